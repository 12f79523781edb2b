import json
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.errors import BadInputError, ImpossibleError
from orchestrator.handoff import copying
from orchestrator.handoff.receive.path_map import PathMap, Rewriting

RULES = ["/data=/new", "/data/deep/=/other", "/daté=/né"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("/data", "/new"),
        ('{"a": "/data/x.png", "b": "/data"}', '{"a": "/new/x.png", "b": "/new"}'),
        ("--in=/data/x:/data/deep/y,/data/deeper", "--in=/new/x:/other/y,/new/deeper"),
        ("file:///data/x", "file:///new/x"),
        (r'"\/data\/x" "a\n/data/y"', r'"\/new\/x" "a\n/new/y"'),
        (json.dumps("/daté/x") + " /daté/x", json.dumps("/né/x") + " /né/x"),
        *(
            (same, same)
            for same in (
                "/database",
                "/data.bak/x",
                "/x/data/y",
                "./data/x",
                "http://data/x",
                "{{output}}/data",
                "$A/data",
            )
        ),
    ],
)
def test_only_whole_prefixes_of_absolute_paths_change(before, after):
    assert PathMap.parse(RULES)(before) == after


@given(
    st.lists(st.sampled_from(["/data", "/data/deep", "/new", "/", " ", '"', "\r\n", "x", "é", "x" * 40])).map("".join)
)
def test_a_file_changes_as_its_text_would_wherever_the_blocks_end(tmp_path_factory, text):
    folder, paths = tmp_path_factory.mktemp("map"), PathMap.parse(RULES)
    (folder / "old").write_bytes(text.encode())
    with mock.patch.multiple(copying, BLOCK=7, REACH=24):
        paths.rewrite(folder / "old", folder / "new", Rewriting(), check=False)
    assert (folder / "new").read_bytes().decode() == paths(text)


def test_the_proof_fails_if_anything_else_changes(tmp_path):
    (tmp_path / "old").write_text('"/data/a" label 1\n')
    write = copying.write
    with (
        mock.patch.object(
            copying, "write", lambda target, blocks: write(target, (each.replace(b"1", b"2") for each in blocks))
        ),
        pytest.raises(ImpossibleError, match="more than its paths"),
    ):
        PathMap.parse(RULES).rewrite(tmp_path / "old", tmp_path / "new", Rewriting(), check=False)


def test_one_endless_line_is_rewritten_in_flat_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(copying, "BLOCK", 1 << 16)
    (tmp_path / "old").write_text(f'"/data/{"x" * 1000}",' * 3000)
    tracemalloc.start()
    PathMap.parse(RULES).rewrite(tmp_path / "old", tmp_path / "new", rewriting := Rewriting(), check=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (rewriting.paths, peak < 1 << 20) == (3000, True)


@pytest.mark.parametrize("words", [["/old"], ["old=/new"], ["/=/new"], ['/old=/a"b'], ["/a=/b", "/a=/c"]])
def test_a_bad_map_is_refused(words):
    with pytest.raises(BadInputError, match="--map"):
        PathMap.parse(words)


def test_a_path_is_checked_with_its_spaces_and_without_the_sentence_around_it(tmp_path):
    (tmp_path / "a b.png").touch()
    (tmp_path / "old").write_text('1,/data/a b.png,cat\n"see /data/a b.png."\n/data/a b.png:12\n/data/gone.png x\n')
    PathMap({"/data": str(tmp_path)}).rewrite(tmp_path / "old", tmp_path / "new", rewriting := Rewriting(), check=True)
    assert (rewriting.paths, rewriting.examples) == (4, [f"{tmp_path}/gone.png"])
