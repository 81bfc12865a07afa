"""A save leaves a file's owner, permissions and links as `torch.save` does, and reports failure as `open` does."""

import contextlib
import errno
import io
import os
import pickle
import resource
import struct
import tempfile
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import kiln

OWNER, GROUP, OTHER_USER = 1234, 2345, 3456
ACCESS_ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
# user::rw- user:OTHER_USER:r-- group::--- mask::r-- other::---, as Linux stores it.
ACL = struct.pack("<I" + "HHi" * 5, 2, 1, 6, -1, 2, 4, OTHER_USER, 4, 0, -1, 16, 4, -1, 32, 0, -1)
OLD = b"old" * 100_000


@pytest.fixture(scope="module")
def fast():
    return kiln.compile(nn.Linear(30, 40).eval(), example_inputs=(torch.ones(30),))


@pytest.fixture(scope="module")
def new(fast):
    file = io.BytesIO()
    kiln.save(fast, file)
    return file.getvalue()


@pytest.fixture
def path():
    """An existing file, in a folder that any user can reach."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        Path(folder, "net.pt").write_bytes(OLD)
        yield Path(folder, "net.pt")


def give_away(path):
    try:
        os.chown(path, OWNER, GROUP)
    except OSError:
        pytest.skip("only root can give a file to another user")


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError:
        pytest.skip(f"this file system has no {name}")


def attributes(path):
    status = path.stat()
    return status.st_uid, status.st_gid, status.st_mode, {name: os.getxattr(path, name) for name in os.listxattr(path)}


@contextlib.contextmanager
def as_another_user():
    os.seteuid(OTHER_USER)
    try:
        yield
    finally:
        os.seteuid(0)


def assert_replaced_by_a_file_like_it(fast, new, path):
    before = attributes(path)
    with path.open("rb") as reader:
        kiln.save(fast, path)
        assert reader.read() == OLD
    assert attributes(path) == before
    assert path.read_bytes() == new
    assert os.listdir(path.parent) == [path.name]


def test_the_owner_group_and_mode_stay(fast, new, path):
    give_away(path)
    path.chmod(0o2640)
    assert_replaced_by_a_file_like_it(fast, new, path)


@pytest.mark.parametrize(("name", "value"), [(ACCESS_ACL, ACL), ("user.origin", b"run\0 7")], ids=["acl", "user"])
def test_extended_attributes_stay(fast, new, path, name, value):
    set_attribute(path, name, value)
    assert_replaced_by_a_file_like_it(fast, new, path)


def test_a_file_does_not_gain_its_folders_default_acl(fast, new, path):
    set_attribute(path.parent, DEFAULT_ACL, ACL)
    assert_replaced_by_a_file_like_it(fast, new, path)


@pytest.mark.parametrize("folder_mode", [0o755, 0o777, 0o1777], ids=oct)
def test_a_user_who_may_only_write_the_file_saves_into_it(fast, new, path, folder_mode):
    give_away(path)
    path.parent.chmod(folder_mode)
    with as_another_user(), pytest.raises(PermissionError):
        kiln.save(fast, path)
    path.chmod(0o666)
    before = attributes(path)
    with as_another_user():
        kiln.save(fast, path)
    assert (attributes(path), path.read_bytes(), os.listdir(path.parent)) == (before, new, [path.name])


def test_every_hard_link_gets_the_new_contents(fast, new, path):
    path.with_name("link").hardlink_to(path)
    kiln.save(fast, path)
    assert path.with_name("link").read_bytes() == new


def test_mapped_weights_are_never_overwritten(fast, new, path):
    kiln.save(fast, path)
    mapped = kiln.load(path, mmap=True)
    path.with_name("link").hardlink_to(path)
    with pytest.raises(OSError, match="mapped"):
        kiln.save(mapped, path)
    assert path.read_bytes() == new
    path.with_name("link").unlink()
    kiln.save(kiln.compile(torch.sin, example_inputs=(torch.ones(1),)), path)
    torch.testing.assert_close(mapped.state_dict(), fast.state_dict())


@pytest.mark.parametrize("folder", ["/proc/self/fd", "/dev/fd"])
@pytest.mark.parametrize("temporary", [tempfile.TemporaryFile, tempfile.NamedTemporaryFile])
def test_a_descriptors_path_writes_to_the_open_file(fast, new, tmp_path, folder, temporary):
    with temporary(dir=tmp_path) as file:
        kiln.save(fast, f"{folder}/{file.fileno()}")
        assert file.read() == new
    assert os.listdir(tmp_path) == []


def test_standard_output_gets_the_file(fast, new, capfdbinary):
    kiln.save(fast, "/dev/stdout")
    assert capfdbinary.readouterr().out == new


def test_a_file_object_is_flushed(fast, new, path):
    with path.open("wb", buffering=1 << 20) as file:
        kiln.save(fast, file)
        assert path.read_bytes() == new


@pytest.mark.parametrize("has_link", [False, True])
def test_a_lack_of_room_leaves_the_old_contents(fast, path, has_link):
    if has_link:
        path.with_name("link").hardlink_to(path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as raised:
            kiln.save(fast, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert path.read_bytes() == OLD


@pytest.mark.parametrize(
    ("name", "kind", "number"),
    [
        ("absent/net.pt", FileNotFoundError, errno.ENOENT),
        ("net.pt/net.pt", NotADirectoryError, errno.ENOTDIR),
        (".", IsADirectoryError, errno.EISDIR),
        ("n" * 300, OSError, errno.ENAMETOOLONG),
    ],
    ids=["no folder", "below a file", "a folder", "too long"],
)
def test_a_failed_save_is_an_os_error_and_a_kiln_error(fast, path, name, kind, number):
    with pytest.raises(kind, match="kiln cannot save to") as raised:
        kiln.save(fast, path.parent / name)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert isinstance(error, kind)
        assert isinstance(error, kiln.Error)
        assert (error.errno, error.filename) == (number, str(path.parent / name))


@pytest.fixture
def large_file(tmp_path):
    """It is past the size from which a load without the original keeps the weights in a file of its own."""
    model = nn.Sequential(nn.Linear(4096, 8400), nn.ReLU(), nn.Linear(8400, 4)).eval()
    with torch.no_grad():
        kiln.save(kiln.compile(model, example_inputs=(torch.randn(2, 4096),)), tmp_path / "large.pt")
    return model, tmp_path / "large.pt"


def mapping_of(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        begin, end = (int(address, 16) for address in line.split()[0].split("-"))
        if begin <= tensor.data_ptr() < end:
            return line
    return ""


@torch.no_grad()
def test_a_large_models_weights_lie_in_a_file_that_outlasts_its_own_being_overwritten(large_file):
    model, path = large_file
    loaded, x = kiln.load(path), torch.randn(2, 4096)
    assert str(path.parent) in mapping_of(loaded.get_parameter("0.weight"))
    assert list(path.parent.iterdir()) == [path]
    assert_close(loaded(x), model(x))

    torch.save({"other": torch.zeros(3)}, path)
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    kiln.save(loaded, path)
    assert_close(kiln.load(path).state_dict(), model.state_dict(), rtol=0, atol=0)

    for one in (loaded, model):
        one.get_parameter("0.weight").data[5] += 1
    assert_close(loaded(x), model(x))
    assert (kiln.explain(loaded).compiled_calls, kiln.explain(loaded).fallback_calls) == (2, 0)


def test_a_large_file_with_a_flipped_bit_is_refused(large_file):
    _, path = large_file
    with path.open("r+b") as file:
        file.seek(100 << 20)
        byte = file.read(1)[0]
        file.seek(100 << 20)
        file.write(bytes([byte ^ 1]))
    with pytest.raises(kiln.FormatError, match="does not match its checksum"):
        kiln.load(path)
