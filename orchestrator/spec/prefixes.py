"""Finding and replacing whole path prefixes in text."""

import json
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping

# A path starts after a separator or file://, and a prefix ends with a whole name: /data is no prefix of /database.
_BEFORE = rb"(?:(?<![\w./~}\x80-\xff-].{%d})|(?<=file://.{%d})|(?<=\\[nt].{%d}))"
_AFTER = rb"""(?=/|\\[/nt"]|[\s"'`,;:|)\]}<>]|\Z)"""


class Prefixes:
    def __init__(self, prefixes: Mapping[str, str], implied: Collection[str] = ()) -> None:
        """The user has not asked for those that are `implied`, which may well match nothing."""
        self.prefixes, self.implied = dict(prefixes), implied
        self.used: Counter[str] = Counter()
        # JSON writers may escape slashes, and what is not ASCII.
        forms = (
            str,
            _as_in_json,
            lambda path: path.replace("/", "\\/"),
            lambda path: _as_in_json(path).replace("/", "\\/"),
        )
        rules = {
            os.fsencode(form(old)): (os.fsencode(form(new)), old)
            for form in reversed(forms)
            for old, new in prefixes.items()
        }
        self._rules = sorted(((old, new, name) for old, (new, name) in rules.items()), key=lambda rule: -len(rule[0]))
        self._numbers = {rule[0]: number for number, rule in enumerate(self._rules)}
        # Each starts with its literal, which is what makes the search fast.
        alternatives = (
            re.escape(old) + _BEFORE % ((len(old),) * 3) + (rb"(?<!\\.{%d})" % len(old)) for old, _, _ in self._rules
        )
        self._pattern = re.compile(b"(?:%s)%s" % (b"|".join(alternatives) or b"(?!)", _AFTER), re.DOTALL)

    def __call__(self, text: str) -> str:
        return os.fsdecode(self._pattern.sub(lambda match: self._rule(match)[1], os.fsencode(text)))

    def _rule(self, match: re.Match[bytes]) -> tuple[bytes, bytes, str]:
        rule = self._rules[self._numbers[match[0]]]
        self.used[rule[2]] += 1
        return rule


def _as_in_json(path: str) -> str:
    return json.dumps(path)[1:-1]
