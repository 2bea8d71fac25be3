"""Imitations of the kernel's files for CPU quotas."""

V1 = "cgroup cgroup rw,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw"


def imitate_container(process, membership, root, system, files):
    mount = f"30 20 0:25 {root} {process}/groups rw shared:4 - {system}"
    texts = {f"groups/{name}": text for name, text in files.items()}
    for name, text in {"cgroup": membership, "mountinfo": mount, **texts}.items():
        (process / name).parent.mkdir(parents=True, exist_ok=True)
        (process / name).write_text(text + "\n")


def v1_quota(microseconds, group=""):
    return {f"{group}cpu.cfs_quota_us": str(microseconds), f"{group}cpu.cfs_period_us": "100000"}


QUOTAS = [
    ("0::/", "/", V2, {"cpu.max": "150000 100000"}, 2),
    ("0::/", "/", V2, {"cpu.max": "max 100000"}, None),
    ("0::/pod/app", "/", V2, {"pod/cpu.max": "300 100", "pod/app/cpu.max": "800 100"}, 3),
    ("4:cpu,cpuacct:/docker/abc", "/docker/abc", V1, v1_quota(50000), 1),
    ("4:cpu,cpuacct:/", "/", V1, v1_quota(-1), None),
    ("0::/", "/", V2, {}, None),
    ("5:cpuset:/a\n4:cpuacct,cpu:/b\n0::/a", "/", V1, v1_quota(400000, "b/"), 4),
]
