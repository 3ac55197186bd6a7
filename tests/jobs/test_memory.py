"""Swap and room, judged from a stand-in for /proc and /sys."""

import pytest

from keyvouch import InputError, memory

GIB = 1 << 30
SWAPS = "Filename Type Size Used Priority\n"


def lay_out(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("device", "files", "private"),
    [
        ("sda2", {"size": "1"}, False),
        ("zram0", {"backing_dev": "none\n"}, True),
        ("zram0", {"backing_dev": "/dev/sda2\n"}, False),
        ("dm-0", {"dm/uuid": "CRYPT-PLAIN-swap\n"}, True),
        ("dm-0", {"dm/uuid": "CRYPT-INTEGRITY-swap\n", "slaves/sda/size": "1"}, False),
        ("dm-1", {"dm/uuid": "LVM-x\n", "slaves/dm-0/dm/uuid": "CRYPT-LUKS2-x\n"}, True),
        ("dm-1", {"slaves/dm-0/dm/uuid": "CRYPT-LUKS2-x\n", "slaves/sdb/size": "1"}, False),
    ],
)
def test_swap_must_be_encrypted_or_in_memory(tmp_path, device, files, private):
    lay_out(tmp_path / "sys/class/block" / device, files)
    table = f"{SWAPS}/dev/{device} partition 8 0 -2\n"
    lay_out(tmp_path, {"proc/swaps": table, f"dev/{device}": ""})
    if private:
        assert memory.check_swap(tmp_path) is None
    else:
        with pytest.raises(InputError, match=f"/dev/{device} is not known to be encrypted"):
            memory.check_swap(tmp_path)


def test_a_swap_file_is_judged_by_its_device(tmp_path):
    memory.check_swap(lay_out(tmp_path, {"proc/swaps": SWAPS}))
    lay_out(tmp_path, {"proc/swaps": f"{SWAPS}/my\\040swap file 8 0 -2\n", "my swap": ""})
    with pytest.raises(InputError, match="/my swap is not known"):
        memory.check_swap(tmp_path)


@pytest.mark.parametrize(
    ("mount", "line", "limit", "usage", "cache"),
    [
        ("cgroup2 none rw", "0::/a/b", "memory.max", "memory.current", "inactive_file"),
        (
            "cgroup none rw,memory",
            "4:memory:/a/b",
            "memory.limit_in_bytes",
            "memory.usage_in_bytes",
            "total_inactive_file",
        ),
    ],
)
def test_a_cgroup_above_ours_limits_the_room(tmp_path, storage, mount, line, limit, usage, cache):
    files = {
        "proc/meminfo": f"MemAvailable: {GIB} kB\n",
        "proc/self/mountinfo": f"40 36 0:36 / /cg rw - {mount}\n",
        "proc/self/cgroup": f"1:cpu:/\n{line}\n",
        f"cg/a/b/{limit}": "max\n",
        f"cg/a/{limit}": "1000\n",
        f"cg/a/{usage}": "700\n",
        "cg/a/memory.stat": f"{cache} 200\n",
    }
    memory.check_room(storage, 500, lay_out(tmp_path, files))
    with pytest.raises(InputError, match=f"cg/a/{limit} leaves 500"):
        memory.check_room(storage, 501, tmp_path)


def test_this_machine_has_no_room_for_a_petabyte(storage):
    memory.check_storage(storage)
    memory.check_room(storage, 1)
    with pytest.raises(InputError, match="needs 1,125,899,906,842,624 bytes"):
        memory.check_room(storage, 1 << 50)
