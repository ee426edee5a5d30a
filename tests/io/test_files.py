"""Saving and loading."""

import copy
import ctypes
import dataclasses
import json
import os
import pickle
import signal
import subprocess
import threading
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import fusemlp as fm
from cases import LAYERS, OUTPUTS, bits, problem, quartic
from fusemlp._io import container
from isolation import command, memory_of, run

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX's modes or signals")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.safetensors"


@pytest.fixture
def saved(path):
    net, X, y = problem([9, fm.Dropout(0.3)])
    net.fit(X, y, epochs=2, batch_size=8)
    net.save(path)
    return net, X, y


@pytest.mark.parametrize(
    ("hidden", "output"),
    [*((name, "categorical") for name in LAYERS), *(("relu", name) for name in OUTPUTS)],
)
def test_every_kind_of_model_comes_back_the_same(hidden, output, dtype, path):
    net, X, y = problem(LAYERS[hidden], OUTPUTS[output], dtype=dtype)
    net.fit(X, y, epochs=1)
    net.save(path)
    for twin in (fm.load(path), pickle.loads(pickle.dumps(net))):
        assert memory_of(twin) == memory_of(net)
        assert twin.hidden == net.hidden
        np.testing.assert_array_equal(twin.predict(X), net.predict(X))


def test_a_new_process_resumes_to_the_bit(saved, path):
    net, X, y = saved
    run(f"""
        _, X, y = problem([9, fm.Dropout(0.3)])
        net = fm.load({str(path)!r})
        net.fit(X, y, epochs=2, batch_size=8)
        net.save({str(path)!r})
    """)
    whole, _, _ = problem(net.hidden)
    whole.fit(X, y, epochs=4, batch_size=8)
    assert memory_of(fm.load(path)) == memory_of(whole)


def test_without_the_optimizer_a_file_is_smaller_and_still_trains(saved, path):
    (net, X, y), size = saved, path.stat().st_size
    net.save(path, optimizer=False)
    assert path.stat().st_size < size / 2
    twin = fm.load(path)
    assert bits(twin) == bits(net)
    assert twin.fit(X, y).loss[-1] < net.loss(X, y) + 0.3


def test_a_checkpoint_resumes_to_the_bit_and_counts_over_all_fits(path):
    net, X, y = problem([9, fm.Dropout(0.3)])
    for epochs in (3, 2):
        net.fit(X, y, epochs=epochs, average=0.9, callbacks=[fm.Checkpoint(path, every=2)])
    twin = fm.load(path)
    assert twin.epochs_trained == 4
    twin.fit(X, y, epochs=1, average=0.9)
    assert memory_of(twin) == memory_of(net)


def test_a_copy_shares_nothing(saved):
    net, X, y = saved
    before = memory_of(net)
    copy.deepcopy(net).fit(X, y)
    assert memory_of(net) == before


def test_one_model_always_gives_the_same_bytes(saved, path):
    contents = path.read_bytes()
    net = fm.load(path)
    net.threads = 7
    net.save(path)
    assert path.read_bytes() == contents


def test_any_safetensors_reader_sees_the_weights_and_one_sorted_entry(saved, path):
    """The model's own arrays are padded or transposed, which safetensors would scramble."""
    net = fm.MLP(100, [20, 100], fm.Gaussian(2), seed=0)
    assert not any(weight.flags.c_contiguous for weight in net.weights)
    net.save(path)
    with safetensors.safe_open(path, "numpy") as file:
        assert {name: file.get_tensor(name).tobytes() for name in net.parameters} == bits(net)
        (text,) = file.metadata().values()
    assert text == json.dumps(json.loads(text), sort_keys=True, separators=(",", ":"))


def test_the_container_stores_arrays_of_any_layout(path):
    table = np.arange(24.0).reshape(4, 6)
    arrays = {"fortran": table.T, "strided": table[:, ::2], "reversed": table[::-1]}
    container.ModelFile({}, arrays).write(path)
    np.testing.assert_equal(container.ModelFile.read(path)[1], arrays)


def test_a_custom_cost_is_left_out_and_asked_for(path):
    net, X, y = problem(output=fm.CustomCost(lambda z, y: quartic(z, y)))
    net.save(path)
    np.testing.assert_array_equal(fm.load(path).predict(X), net.predict(X))
    with pytest.raises(ValueError, match="cost=your_function"):
        fm.load(path).fit(X, y)
    twins = fm.load(path, cost=quartic), copy.deepcopy(net), net
    assert len({tuple(twin.fit(X, y).loss) for twin in twins}) == 1


@posix_only
@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_the_mode_follows_the_umask(umask, mode, path):
    previous = os.umask(umask)
    try:
        problem()[0].save(path)
    finally:
        os.umask(previous)
    assert path.stat().st_mode & 0o777 == mode


@posix_only
def test_saving_over_a_file_keeps_it_private_and_keeps_links_to_it(saved, path):
    link = path.with_name("latest")
    link.symlink_to(path)
    path.chmod(0o600)
    problem(inputs=2)[0].save(link)
    assert link.is_symlink()
    assert (fm.load(path).inputs, path.stat().st_mode & 0o777) == (2, 0o600)


@pytest.mark.skipif(os.name != "nt", reason="needs the access lists of Windows")
def test_saving_over_a_file_keeps_its_access_list(saved, path):
    api, text, descriptor = ctypes.WinDLL("advapi32"), ctypes.c_wchar_p(), ctypes.c_void_p()
    to_text = api.ConvertSecurityDescriptorToStringSecurityDescriptorW
    from_text = api.ConvertStringSecurityDescriptorToSecurityDescriptorW
    owner, access_list = 1, 4

    def read(part):
        room, size = ctypes.create_string_buffer(4096), ctypes.c_ulong()
        assert api.GetFileSecurityW(str(path), part, room, len(room), ctypes.byref(size))
        assert to_text(room, 1, part, ctypes.byref(text), None)
        return text.value

    inherited, owner_alone = read(access_list), f"D:P(A;;FA;;;{read(owner)[2:]})"
    assert from_text(owner_alone, 1, ctypes.byref(descriptor), None)
    assert api.SetFileSecurityW(str(path), access_list, descriptor)
    private = read(access_list)
    problem(inputs=2)[0].save(path)
    assert read(access_list) == private != inherited
    assert fm.load(path).inputs == 2


def test_a_place_that_cannot_hold_a_file_is_refused(tmp_path):
    cases = [("no/net", "does not exist"), (".", "is a folder")]
    if os.name == "posix":
        os.mkfifo(tmp_path / "pipe")
        cases.append(("pipe", "a pipe"))
    for name, match in cases:
        for use in (problem()[0].save, fm.Checkpoint):
            with pytest.raises((OSError, ValueError), match=match):
                use(tmp_path / name)


def test_a_save_waits_for_a_reader_of_the_old_file(saved, path):
    with open(path, "rb") as reader:
        (closing := threading.Timer(0.05, reader.close)).start()
        problem(inputs=2)[0].save(path)
        closing.join()
    assert (fm.load(path).inputs, list(path.parent.iterdir())) == (2, [path])


def test_a_save_that_fails_at_any_point_leaves_the_old_file_alone(saved, path):
    contents = path.read_bytes()
    for call in ("os.fsync", "os.replace"):
        with mock.patch(call, side_effect=OSError("no room")), pytest.raises(OSError, match="room"):
            problem(inputs=2)[0].save(path)
        assert (path.read_bytes(), list(path.parent.iterdir())) == (contents, [path])


def test_a_path_that_is_not_a_file_is_refused(path):
    with pytest.raises(FileNotFoundError):
        fm.load(path)
    with open(path, "wb") as file, pytest.raises(TypeError, match="PathLike"):
        fm.load(file.fileno())


@posix_only
@pytest.mark.parametrize("reaction", ["SIG_IGN", "SIG_DFL"], ids=["full_disk", "killed"])
def test_a_save_that_is_cut_short_leaves_the_old_file(reaction, saved, path):
    contents = path.read_bytes()
    script = f"""
        import resource, signal
        import safetensors.numpy
        net = fm.MLP(100, [100], fm.Gaussian())
        signal.signal(signal.SIGXFSZ, signal.{reaction})
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        net.save({str(path)!r})
    """
    done = subprocess.run(command(script), capture_output=True, text=True, timeout=120)
    if reaction == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert "File too large" in done.stderr
        assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == contents


def assert_refused(path, match):
    with pytest.raises(fm.ModelFileError, match=match) as caught:
        fm.load(path)
    assert str(path) in str(caught.value)


def test_a_truncated_file_is_refused(saved, path):
    contents = path.read_bytes()
    for size in (0, 5, 8, 100, len(contents) // 2, len(contents) - 1):
        path.write_bytes(contents[:size])
        assert_refused(path, "truncated")


def test_a_flipped_bit_is_refused_wherever_it_falls(saved, path):
    contents = path.read_bytes()
    for place in range(0, len(contents), 13):
        altered = bytearray(contents)
        altered[place] ^= 1 << place % 8
        path.write_bytes(altered)
        assert_refused(path, "Cannot load")


def test_a_foreign_file_is_refused(saved, path):
    for contents in (pickle.dumps(saved[0]), b"x,y\n1,2\n3,4\n"):
        path.write_bytes(contents)
        assert_refused(path, "not a safetensors file")
    safetensors.numpy.save_file({"weight": np.ones(3)}, path)
    assert_refused(path, "fusemlp did not write it")
    for text in ("[]", "{", "[" * 10**5):
        safetensors.numpy.save_file({}, path, {"fusemlp": text})
        assert_refused(path, "description is not valid")


def test_a_newer_file_asks_for_an_upgrade(path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(container, "FORMAT", container.FORMAT + 1)
        problem()[0].save(path)
    assert_refused(path, "upgrade")


def nested(depth):
    layers = [{"type": "LayerNorm", "epsilon": 1.0}]
    for _ in range(depth):
        layers = [{"type": "Residual", "layers": layers}]
    return layers


def dense(units):
    return {"type": "Dense", "units": units, "activation": "relu"}


@pytest.mark.parametrize(
    ("changes", "match"),
    [
        ({"inputs": 12}, r"disagree.*\(12, 9\)"),
        ({"dtype": "float64"}, "disagree"),
        ({"optimizer": None}, "disagree"),
        ({"hidden": [dense(50_000), dense(50_000)]}, "disagree"),
        ({"hidden": [dense(10**12)]}, "at most"),
        ({"hidden": [dense(1)] * 10_001}, "too deep"),
        ({"hidden": nested(40)}, "nested more than 32"),
        ({"hidden": [{"type": "Attention"}]}, "Attention"),
        ({"output": dense(5)}, "output must be"),
        ({"seed": -1}, "seed"),
        ({"progress": {"epochs": 0, "shuffles": 0, "steps": 2**70}}, "steps"),
    ],
)
def test_a_wrong_description_with_a_right_checksum_is_refused_cheaply(changes, match, saved, path):
    document, arrays = container.ModelFile.read(path)
    document["network"] |= changes
    container.ModelFile(document, arrays).write(path)
    tracemalloc.start()
    try:
        assert_refused(path, match)
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_the_deepest_nesting_that_can_be_built_can_be_loaded(path):
    layer = fm.Dense(11, fm.PReLU())
    for _ in range(32):
        layer = fm.Residual([layer])
    problem([layer])[0].save(path)
    assert fm.load(path).hidden == (layer,)


def test_loading_a_file_that_shrinks_meanwhile_is_refused(saved, path, monkeypatch):
    """As when cp writes over it. A memory map would end the process."""
    fm.MLP(300, [300], fm.Gaussian()).save(path)
    read_tensors = container._read_tensors
    monkeypatch.setattr(
        container, "_read_tensors", lambda *x: os.truncate(path, 0) or read_tensors(*x)
    )
    assert_refused(path, "truncated")


def test_a_write_protected_file_is_not_replaced(saved, path):
    contents = path.read_bytes()
    path.chmod(0o444)
    for use in (problem()[0].save, problem()[0].to_onnx, fm.Checkpoint):
        with pytest.raises(PermissionError, match="write-protected"):
            use(path)
    assert path.read_bytes() == contents


@posix_only
@pytest.mark.parametrize("may_give_away", [True, False])
def test_saving_over_a_file_keeps_its_owner_and_mode(may_give_away, saved, path, monkeypatch):
    if os.geteuid() != 0:
        pytest.skip("needs root, to make another user's file")
    os.chown(path, 4321, 8765)
    path.chmod(0o660)
    if not may_give_away:
        monkeypatch.setattr(os, "chown", mock.Mock(side_effect=PermissionError))
    problem(inputs=2)[0].save(path)
    status = path.stat()
    assert (status.st_uid, status.st_gid, status.st_mode & 0o777) == (4321, 8765, 0o660)
    assert (fm.load(path).inputs, list(path.parent.iterdir())) == (2, [path])


def test_a_field_that_a_file_lacks_has_its_default_and_an_unknown_one_is_refused(saved, path):
    document, arrays = container.ModelFile.read(path)
    dropout = document["network"]["hidden"][1]
    del dropout["rescale"]
    container.ModelFile(document, arrays).write(path)
    assert fm.load(path).hidden == saved[0].hidden
    dropout["shape"] = "gaussian"
    container.ModelFile(document, arrays).write(path)
    assert_refused(path, "shape")


@dataclasses.dataclass(frozen=True)
class Rate(fm.Poisson):
    unit: str = "hour"


class Wide(fm.Dense):
    pass


def test_a_subclass_trains_pickles_as_itself_and_is_saved_as_its_base(path):
    net, X, y = problem([Wide(4, init=lambda rng, shape: rng.normal(size=shape))], Rate(2, "day"))
    net.note = "mine"
    net.fit(X, y, epochs=1)
    net.save(path)
    assert (fm.load(path).hidden, fm.load(path).output) == ((fm.Dense(4),), fm.Poisson(2))
    for twin in (pickle.loads(pickle.dumps(net)), copy.deepcopy(net), copy.copy(net)):
        assert (twin.hidden, twin.output, twin.note) == (net.hidden, net.output, "mine")
        assert memory_of(twin) == memory_of(net)


@pytest.mark.parametrize("refused", ["chmod", "utime"])
def test_saving_again_works_on_a_drive_that_refuses_metadata(refused, tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    net, X, y = problem()
    net.save(tmp_path / "net")
    monkeypatch.setattr(os, refused, refuse)
    net.fit(X, y, epochs=1, callbacks=[fm.Checkpoint(tmp_path / "net")])
    assert bits(fm.load(tmp_path / "net")) == bits(net)
