import collections
import pickle
import sys
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from trainonce import link
from trainonce.hashing import hash_file
from trainonce.saving import writing
from trainonce.saving.writing import Save

pytestmark = pytest.mark.frameworks


@pytest.mark.parametrize("room", [10**9, 100])
def test_a_state_is_written_as_it_was_from_buffers_that_are_reused_or_at_once_without_room(tmp_path, room):
    import torch

    model, buffers, places = torch.nn.Linear(8, 8), writing.Buffers(), set()
    for _ in range(2):
        state = {
            "model": model.state_dict(),
            "tied": [model.weight],
            "empty": torch.zeros(0),
            "bf16": torch.ones(3).bfloat16(),
        }
        before, save = model.weight.detach().clone(), Save(tmp_path, buffers)
        (tmp_path / "state.pt").unlink(missing_ok=True)
        buffers.recycle()
        with mock.patch.object(writing, "free_memory", lambda: room):
            save.write(
                tmp_path / "state.pt",
                state,
                lambda state, file: (places.add(state["tied"][0].data_ptr()), torch.save(state, file)),
            )
        assert (tmp_path / "state.pt").exists() == bool(save.why_at_once) == (room == 100)
        model.weight.data += 1
        save.flush()

        loaded = torch.load(tmp_path / "state.pt")
        assert torch.equal(loaded["model"]["weight"], before)
        assert loaded["model"]["weight"].data_ptr() == loaded["tied"][0].data_ptr()
        assert save.files["state.pt"]["sha256"] == hash_file(tmp_path / "state.pt")
    assert (len(places), 0 < writing.free_memory() < 10**14) == (1, True)


def test_the_copy_is_what_torch_would_have_saved(tmp_path):
    import numpy
    import torch

    model, flat, generator = torch.nn.Linear(2, 2), torch.zeros(6), numpy.random.default_rng(0)
    state = {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1), "flat": flat, "view": flat[2:]}
    state |= {"counts": collections.Counter(a=5), "one": generator, "other": generator, "array": numpy.ones(3)}
    state |= {"turned": torch.ones(2, 3).t(), "eight": torch.ones(2).to(torch.float8_e4m3fn), "itself": state}
    save = Save(tmp_path, writing.Buffers())
    save.write(tmp_path / "state.pt", state, torch.save)
    state["array"] += 1
    save.flush()

    loaded = torch.load(tmp_path / "state.pt", weights_only=False)
    loaded["flat"] += 1
    assert loaded["optimizer"].param_groups[0]["params"][0] is loaded["model"].weight
    assert (loaded["itself"] is loaded, loaded["one"] is loaded["other"], save.why_at_once) == (True, True, None)
    assert (loaded["counts"], loaded["view"].sum(), loaded["array"].sum()) == ({"a": 5}, 4, 3)
    assert (loaded["turned"].stride(), loaded["eight"].float().sum()) == ((1, 3), 2)


def test_arrays_need_room_too_and_what_cannot_be_pickled_is_written_at_once(tmp_path):
    import numpy

    for state, why in (({"w": numpy.ones(100)}, "no memory"), ({"w": lambda: 1}, "pickling")):
        save = Save(tmp_path, writing.Buffers())
        with mock.patch.object(writing, "free_memory", lambda: 100):
            save.write(tmp_path / "state.npz", state, lambda state, file: numpy.savez(file, w=numpy.ones(2)))
        assert (why in save.why_at_once, numpy.load(tmp_path / "state.npz")["w"].sum()) == (True, 2)


def test_the_hash_of_a_file_that_is_written_over_is_forgotten(tmp_path):
    save = Save(tmp_path, None)
    for name in "ab":
        save.write(tmp_path / name, [1], pickle.dump)
    (tmp_path / "b").write_bytes(pickle.dumps([2]))
    assert list(save.files) == ["a"]


Device = collections.namedtuple("Device", "type index")


class FakeTorch:
    """The CUDA parts, with no GPU: a copy that does not block arrives only when its own device is waited for."""

    uint8 = "uint8"

    def __init__(self):
        self.under_way = under_way = collections.defaultdict(list)

        class Storage:
            def __init__(self, data, device):
                self.data, self.device, self._cdata = bytearray(data), device, id(self)

            def nbytes(self):
                return len(self.data)

            def untyped_storage(self):
                return self

            def copy_(self, source, non_blocking):
                if non_blocking and source.device.type != "cpu":
                    under_way[source.device].append((self, source))
                else:
                    self.data[:] = source.data
                return self

        class Typed:
            def __init__(self, wrap_storage, **_):
                self.data = wrap_storage.data

        self.UntypedStorage, self.storage, self.cuda = Storage, SimpleNamespace(TypedStorage=Typed), self

    def empty(self, size, **_):
        return self.UntypedStorage(size, Device("cpu", None))

    def synchronize(self, device=None):
        for target, source in self.under_way.pop(device or Device("cuda", 0), ()):
            target.data[:] = source.data


@pytest.fixture
def fake_torch(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", fake := FakeTorch())
    monkeypatch.delenv("LOCAL_WORLD_SIZE", raising=False)
    return fake


def test_the_copy_waits_for_every_device_that_holds_a_tensor(fake_torch):
    devices = [Device("cuda", 0), Device("cuda", 3), Device("xpu", 0), Device("cpu", None)]
    state = [fake_torch.UntypedStorage(b"weights", device) for device in devices]
    assert [each.data for each in writing.Buffers().snapshot(state)()] == [b"weights"] * 4


@pytest.mark.parametrize(("kind", "size", "fits"), [("cuda", 1024, True), ("cuda", 1025, False), ("cpu", 1025, True)])
def test_a_pinned_buffer_needs_room_for_the_next_power_of_two(fake_torch, tmp_path, kind, size, fits):
    save = Save(tmp_path, writing.Buffers())
    with mock.patch.object(writing, "free_memory", lambda: 2000):
        save.write(tmp_path / "state", fake_torch.UntypedStorage(size, Device(kind, 0)), lambda state, file: None)
    assert (save.why_at_once is None) == fits


@pytest.mark.parametrize(
    ("line", "group", "limit", "stat"),
    [
        ("0::/job/step", "job", "memory.max", "anon 100\nfile 800\nshmem 300"),
        ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss 100\ntotal_shmem 300"),
    ],
)
def test_shared_memory_counts_against_the_jobs_limit(tmp_path, line, group, limit, stat):
    files = {"proc/meminfo": "MemAvailable: 9 kB", "proc/self/cgroup": line}
    files |= {f"sys/fs/cgroup/{group}/{limit}": "1000", f"sys/fs/cgroup/{group}/memory.stat": stat}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert writing.free_memory(tmp_path) == 600


def test_a_saves_own_thread_reads_the_peak_memory_of_the_ranks_gpu(fake_torch):
    fake_torch.is_initialized, fake_torch.device_count = lambda: True, lambda: 4
    fake_torch.max_memory_reserved = lambda device=0: 7000 if device == 2 else 0
    peaks = []
    (thread := threading.Thread(target=lambda: peaks.append(link._peak_gpu_memory()))).start()
    thread.join()
    assert peaks == [7000]
