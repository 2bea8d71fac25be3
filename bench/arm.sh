#!/usr/bin/env bash
# Runs convswap on an aarch64 Python under qemu-user: optimize (exact, pruned, int8), save, load and
# export. It shows correctness, never speed. On Debian it needs, as root:
#   apt-get install qemu-user mmdebstrap gcc-aarch64-linux-gnu
# The argument is a folder to keep the downloads in.
set -euo pipefail
here="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
folder="$(realpath -m "${1:?give a folder for the aarch64 system}")"
mkdir -p "$folder/bin"

if [[ ! -d "$folder/root" ]]; then
    mmdebstrap --variant=extract --arch=arm64 --include=python3,libstdc++6,libgomp1,zlib1g \
        bookworm "$folder/root" /etc/apt/sources.list.d/debian.sources
fi
if [[ ! -d "$folder/site" ]]; then
    python3 -m pip install --quiet --target "$folder/site" --only-binary :all: \
        --python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 --platform manylinux_2_18_aarch64 \
        --platform manylinux_2_25_aarch64 --platform manylinux_2_26_aarch64 \
        "torch>=2.11" llvmlite numpy pillow safetensors jinja2 rich beautifulsoup4
fi

# The emulator looks in this root first. torch crashes on the host's description of its processors.
identification="$folder/root/sys/devices/system/cpu/cpu0/regs/identification"
mkdir -p "$folder/root/proc" "$identification"
echo 0x00000000414fd0c1 >"$identification/midr_el1"
for processor in $(seq 0 $(($(nproc --all) - 1))); do
    printf '%s\t: %s\n' processor "$processor" Features "fp asimd atomics cpuid asimddp" \
        "CPU implementer" 0x41 "CPU architecture" 8 "CPU variant" 0x3 "CPU part" 0xd0c \
        "CPU revision" 1
    echo
done >"$folder/root/proc/cpuinfo"

# Without binfmt_misc, the emulated Python can start another only through this script.
cat >"$folder/bin/python" <<END
#!/bin/sh
exec "$(command -v qemu-aarch64)" -cpu neoverse-n1 -L "$folder/root" -0 "$folder/bin/python" "$folder/root/usr/bin/python3.11" "\$@"
END
chmod +x "$folder/bin/python"
ln -sf "$(command -v aarch64-linux-gnu-ld)" "$folder/bin/ld"
PATH="$folder/bin" PYTHONHOME="$folder/root/usr" PYTHONPATH="$here/..:$folder/site" \
    CONVSWAP_CACHE_DIR="$folder/cache" "$folder/bin/python" "$here/whole_path.py"
