"""An arm that has moved, or a branch of one, reads its campaign file with the paths of the cluster that it is on.

Its science stays as the file has it.
"""

import os
from collections.abc import Mapping
from contextlib import suppress

from orchestrator.armdir.user_files import digest_input
from orchestrator.model.arm import ArmSpec
from orchestrator.model.paths import is_sent
from orchestrator.model.secrets import change_strings, strings_in
from orchestrator.spec.arms import Draft
from orchestrator.spec.prefixes import Prefixes

_MAY_NAME_PATHS = (
    *("command", "params", "spellings", "env", "templates", "resume_args", "gate", "after", "evaluate"),
    *("checkpoints", "watch", "setup", "wrap"),
)


def has_moved(spec: ArmSpec) -> bool:
    return bool(spec.moved or spec.copy_of)


def moved_on(moved: Mapping[str, str], prefixes: Mapping[str, str]) -> dict[str, str]:
    """An arm's `moved` after one more move. The copies of a laptop's files are found by their own way."""
    further = Prefixes(prefixes)
    both = {
        **{old: further(new) for old, new in moved.items()},
        **{k: v for k, v in prefixes.items() if k not in moved},
    }
    return {old: new for old, new in both.items() if old != new and not (is_sent(old) or is_sent(new))}


def lasting(moved: Mapping[str, str]) -> dict[str, str]:
    """Prefixes that leave alone what they have rewritten before, also where a new one lies below an old one."""
    return {**{new: new for new in moved.values()}, **moved}


def with_the_science_of_its_file(old: ArmSpec, new: ArmSpec) -> ArmSpec:
    """For one that was resolved from its record, so that it is still a twin of the same arm on the first cluster."""
    said = [*strings_in(old.science)]
    back = Prefixes({here: there for there, here in old.moved.items() if any(there in each for each in said)})
    changed = (key for key in ("command", "params", "env") if new.science.get(key) not in (None, old.science.get(key)))
    science = {**new.science, **{key: change_strings(new.science[key], back) for key in changed}}
    return new.model_copy(update={"science": science})


def paths_here(old: ArmSpec, draft: Draft) -> dict[str, str]:
    """What to read in place of the draft's inputs and links. `old` is that arm as it is on record, or its parent.

    An arm keeps its copy of an input unless the file now names other contents. A branch takes it if there are none.
    """
    change, recorded = Prefixes(lasting(old.moved)), old.all_inputs()
    instead = {path: change(path) for path in draft.settings.links.values() if not os.path.exists(path)}
    for name, source in draft.settings.all_inputs().items():
        path = instead[source.path] = source.path if os.path.exists(source.path) else change(source.path)
        if name in old.copy_of and name in recorded:
            same = path == old.copy_of[name] and not os.path.exists(path)
            with suppress(OSError):
                if draft.name == old.name and not same:
                    same = digest_input(source.model_copy(update={"path": path})) == old.science["inputs"][name]
            instead[source.path] = recorded[name].path if same else path
    return {named: path for named, path in instead.items() if path != named}


def as_moved(old: ArmSpec, new: ArmSpec) -> ArmSpec:
    """What its cluster's own entry gave is left as it is."""
    if not has_moved(old):
        return new
    stored, change, before, now = new.stored(), Prefixes(lasting(old.moved)), old.all_inputs(), new.all_inputs()
    stored |= {key: change_strings(stored.get(key), change) for key in _MAY_NAME_PATHS if key not in new.from_cluster}
    for name in (name for name in new.exports if f"exports.{name}" not in new.from_cluster):
        stored["exports"][name] = change_strings(stored["exports"][name], change)
    kept = {name: path for name, path in old.copy_of.items() if name in now and now[name] == before.get(name)}
    return ArmSpec.model_validate({**stored, "moved": old.moved, "copy_of": {**kept, **new.copy_of}})
