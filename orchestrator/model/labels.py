"""An arm's tags and note, and whether it is archived. Its campaign file and the verbs both have a say."""

from dataclasses import dataclass

from orchestrator.model.history import Carrying, History
from orchestrator.model.records import AmendRequest, spec_in


@dataclass(frozen=True)
class Labelled:
    tags: list[str]
    note: str | None
    archived: bool


def labels_of(history: History) -> Labelled:
    """The last word counts. A new spec has one only on what it changes, so it undoes nothing that a verb did."""
    spec, archived = history.arm.spec, False
    tags, note = set(spec.tags), spec.note
    for request in history.requests:
        if new := spec_in(request):
            tags = tags - set(spec.tags).difference(new.tags) | set(new.tags).difference(spec.tags)
            note, spec = note if new.note == spec.note else new.note, new
        if isinstance(request, AmendRequest) and (labels := request.labels):
            tags = tags.union(labels.add).difference(labels.remove)
            note = note if labels.note is None else labels.note
            archived = archived if labels.archived is None else labels.archived
        archived &= not isinstance(request, Carrying)
    return Labelled(sorted(tags), note or None, archived and not history.goes_on)
