"""The Triton kernels. Each sums in float32 and applies bias, residual and activation as it stores.

The caller provides dense tensors in the stated layout, small enough for 32-bit offsets. The kernels
mask every edge themselves. Map sizes are run-time arguments, so a new size seldom compiles anew.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

_INTERPRETED = constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _clamp(y: tensor, low: tensor, high: tensor) -> tensor:
    # Comparisons keep NaN, which tl.maximum and tl.minimum would drop.
    y = tl.where(y < low, low, y)
    return tl.where(y > high, high, y)


@triton.jit
def _activate(y: tensor, low: tensor, high: tensor, slope: tensor, KIND: constexpr) -> tensor:
    if KIND == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif KIND == "clamp":
        y = _clamp(y, low, high)
    elif KIND == "leaky_relu":
        y = tl.where(y < 0, y * slope, y)
    elif KIND == "sigmoid":
        y = tl.sigmoid(y)
    elif KIND == "silu":
        y = y * tl.sigmoid(y)
    elif KIND == "hardsigmoid":
        y = _clamp(y + 3, 0.0, 6.0) * (1 / 6)
    elif KIND == "hardswish":
        y = y * (_clamp(y + 3, 0.0, 6.0) * (1 / 6))
    elif KIND == "gelu":
        y = 0.5 * y * (1 + tl.erf(y * 0.7071067811865476))
    elif KIND == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u), and the factor is 2 * sqrt(2 / pi).
        y = y * tl.sigmoid(1.5957691216057308 * (y + 0.044715 * y * y * y))
    else:
        tl.static_assert(KIND == "identity")
    return y


@triton.jit
def _store(
    biased: tensor,
    at: tensor,
    inside: tensor,
    out: tensor,
    residual: tensor,
    low: tensor,
    high: tensor,
    slope: tensor,
    ACTIVATION: constexpr,
) -> None:
    if residual is not None:
        biased += tl.load(residual + at, inside, 0.0).to(tl.float32)
    y = _activate(biased, low, high, slope, ACTIVATION)
    tl.store(out + at, y.to(out.dtype.element_ty), inside)


@triton.jit
def _round_to_tf32(x: tensor) -> tensor:
    # Tensor cores truncate, which would shrink every product a little, layer after layer.
    rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return tl.where(x == x, rounded, float("nan"))


@triton.jit(do_not_specialize=["pixels", "height", "width", "out_height", "out_width"])
def shift_conv(
    x: tensor,
    out: tensor,
    residual: tensor,
    weights: tensor,
    live_taps: tensor,
    bias: tensor,
    pixels: tensor,
    height: tensor,
    width: tensor,
    out_height: tensor,
    out_width: tensor,
    row_stride: tensor,
    column_stride: tensor,
    row_dilation: tensor,
    column_dilation: tensor,
    top: tensor,
    left: tensor,
    outputs: tensor,
    low: tensor,
    high: tensor,
    slope: tensor,
    GROUPS: constexpr,
    CHANNELS: constexpr,
    TAPS: constexpr,
    KERNEL_WIDTH: constexpr,
    ACTIVATION: constexpr,
    TF32: constexpr,
    PIXELS: constexpr,
    OUTPUTS: constexpr,
    DEPTH: constexpr,
) -> None:
    """out[p, o] = sum over taps t and channels c of x[p shifted by t, c] * weight[o, t, c].

    `x`, `out` and `residual` are channels_last. `CHANNELS` and `outputs` count one group's.
    `weights` is `[group, o, t * CHANNELS + c]`, zero-padded to multiples of `OUTPUTS` and `DEPTH`.
    `live_taps[t]` is the tap's place in the kernel. It is None if all are live, since a load that
    depends on a load halves the depth of the compiler's pipeline.
    """
    STEPS: constexpr = (TAPS * CHANNELS + DEPTH - 1) // DEPTH
    # Neighbouring programs share their pixels, so that the input is read from memory once.
    blocks = tl.cdiv(outputs, OUTPUTS)
    block = tl.program_id(0) % (GROUPS * blocks)
    group = block // blocks
    pixel = tl.program_id(0) // (GROUPS * blocks) * PIXELS + tl.arange(0, PIXELS)
    image = pixel // (out_height * out_width)
    row = pixel // out_width % out_height * row_stride - top
    column = pixel % out_width * column_stride - left
    corner = ((image * height + row) * width + column) * (GROUPS * CHANNELS) + group * CHANNELS
    depth = tl.arange(0, DEPTH)
    panel = (block * OUTPUTS + tl.arange(0, OUTPUTS))[None, :] * (STEPS * DEPTH) + depth[:, None]

    sums = tl.zeros((PIXELS, OUTPUTS), tl.float32)
    for step in range(STEPS):
        if CHANNELS % DEPTH == 0:
            # One tap for the whole step, so each pixel's channels load as wide vectors.
            tap = step // (CHANNELS // DEPTH)
            channel = step % (CHANNELS // DEPTH) * DEPTH + depth[None, :]
        else:
            tap = (step * DEPTH + depth[None, :]) // CHANNELS
            channel = (step * DEPTH + depth[None, :]) % CHANNELS
        inside = (pixel[:, None] < pixels) & (tap < TAPS)
        if live_taps is not None:
            tap = tl.load(live_taps + tl.minimum(tap, TAPS - 1))
        down, across = tap // KERNEL_WIDTH * row_dilation, tap % KERNEL_WIDTH * column_dilation
        inside &= (row[:, None] + down >= 0) & (row[:, None] + down < height)
        inside &= (column[:, None] + across >= 0) & (column[:, None] + across < width)
        shift = (down * width + across) * (GROUPS * CHANNELS)
        a = tl.load(x + (corner[:, None] + shift + channel), inside, 0.0)
        b = tl.load(weights + (panel + step * DEPTH))
        if _INTERPRETED:  # its bfloat16 product is wrong
            a, b = a.to(tl.float32), b.to(tl.float32)
        if TF32:
            sums = tl.dot(_round_to_tf32(a), b, sums, input_precision="tf32")
        else:
            sums = tl.dot(a, b, sums, input_precision="ieee")

    output = block % blocks * OUTPUTS + tl.arange(0, OUTPUTS)
    sums += tl.load(bias + (group * outputs + output), output < outputs, 0.0)[None, :]
    at = (pixel[:, None] * GROUPS + group) * outputs + output[None, :]
    stored = (pixel < pixels)[:, None] & (output < outputs)[None, :]
    _store(sums, at, stored, out, residual, low, high, slope, ACTIVATION)


@triton.jit(
    do_not_specialize=[
        "batch",
        "image_runs",
        "plane_runs",
        "out_width",
        "row_pitch",
        "column_stride",
        "outputs",
    ]
)
def ellr_conv(
    x: tensor,
    out: tensor,
    residual: tensor,
    values: tensor,
    offsets: tensor,
    starts: tensor,
    channels: tensor,
    bias: tensor,
    batch: tensor,
    image_runs: tensor,
    plane_runs: tensor,
    out_width: tensor,
    row_pitch: tensor,
    column_stride: tensor,
    outputs: tensor,
    low: tensor,
    high: tensor,
    slope: tensor,
    ACTIVATION: constexpr,
    RUN: constexpr,
    ROWS: constexpr,
    PIXELS: constexpr,
    UNROLL: constexpr,
) -> None:
    """out[channels[r], p] = sum over row r's entries e of values[e, r] * x[offsets[e, r] + p].

    `x` is NCHW and already padded; `out` and `residual` are NCHW. Rows come longest first, in
    blocks of `ROWS`. Block b owns entries `starts[b]` to `starts[b + 1]` of `[entry, ROWS]` arrays,
    a multiple of `UNROLL`. An offset below 0 marks an unused slot.

    Offsets and sizes count runs of `RUN` pixels, which tells the compiler that loads are aligned.
    A `RUN` above 1 requires a 1x1 kernel at stride 1, and `PIXELS` is at least 32 runs.
    """
    blocks = tl.cdiv(outputs, ROWS)
    block = tl.program_id(0) % blocks
    # One axis for rows and runs fixes the layout in every Triton release: a warp takes 32
    # neighbouring runs of one row, and a thread's runs share each entry's offset and value.
    WARP: constexpr = 32
    lane = tl.arange(0, ROWS * PIXELS // RUN)[:, None]
    row = lane // WARP % ROWS
    run = tl.program_id(0) // blocks * (PIXELS // RUN) + lane // (WARP * ROWS) * WARP + lane % WARP
    within = tl.arange(0, RUN)[None, :]
    # Lanes past the end read the last image again, which spares the loop a mask.
    image, place = tl.minimum(run // plane_runs, batch - 1), run % plane_runs
    source = image * image_runs + place // out_width * row_pitch + place % out_width * column_stride
    real = block * ROWS + row < outputs
    channel = tl.load(channels + (block * ROWS + row), real, 0)

    sums = tl.zeros((ROWS * PIXELS // RUN, RUN), tl.float32) + tl.load(bias + channel)
    entry, end = tl.load(starts + block), tl.load(starts + block + 1)
    while entry < end:
        for ahead in tl.static_range(UNROLL):
            slot = (entry + ahead) * ROWS + row
            offset = tl.load(offsets + slot)
            strip = tl.load(x + ((offset + source) * RUN + within), offset >= 0, 0.0)
            sums += tl.load(values + slot) * strip.to(tl.float32)
        entry += UNROLL

    at = ((image * outputs + channel) * plane_runs + place) * RUN + within
    stored = real & (run < batch * plane_runs)
    _store(sums, at, stored, out, residual, low, high, slope, ACTIVATION)


@triton.jit
def epilogue(
    out: tensor,
    residual: tensor,
    bias: tensor,
    count: tensor,
    channels: tensor,
    plane: tensor,
    low: tensor,
    high: tensor,
    slope: tensor,
    ACTIVATION: constexpr,
    BLOCK: constexpr,
) -> None:
    """The epilogue alone, in place. Element i has channel `i // plane % channels`."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    y = tl.load(out + at, at < count, 0.0).to(tl.float32) + tl.load(bias + at // plane % channels)
    _store(y, at, at < count, out, residual, low, high, slope, ACTIVATION)


@triton.jit(do_not_specialize=["count", "height", "width", "out_height", "out_width"])
def pool(
    x: tensor,
    out: tensor,
    row_shares: tensor,
    column_shares: tensor,
    count: tensor,
    pitch: tensor,
    height: tensor,
    width: tensor,
    out_height: tensor,
    out_width: tensor,
    ROWS: constexpr,
    COLUMNS: constexpr,
    ROW_STRIDE: constexpr,
    COLUMN_STRIDE: constexpr,
    TOP: constexpr,
    LEFT: constexpr,
    LARGEST: constexpr,
    BLOCK: constexpr,
) -> None:
    """The largest value or the mean of each window. Pixels are `pitch` elements apart."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    out_x, out_y = at // pitch % out_width, at // (pitch * out_width) % out_height
    plane = at // (pitch * out_width * out_height) * (pitch * width * height) + at % pitch
    neutral: constexpr = -float("inf") if LARGEST else 0.0
    total = tl.full((BLOCK,), neutral, tl.float32)
    for tap in tl.static_range(ROWS * COLUMNS):
        row = out_y * ROW_STRIDE - TOP + tap // COLUMNS
        column = out_x * COLUMN_STRIDE - LEFT + tap % COLUMNS
        inside = (at < count) & (row >= 0) & (row < height) & (column >= 0) & (column < width)
        value = tl.load(x + (plane + (row * width + column) * pitch), inside, 0.0).to(tl.float32)
        if LARGEST:
            total = tl.where(inside & ((value > total) | (value != value)), value, total)
        else:
            total += value
    if not LARGEST:
        total *= tl.load(row_shares + out_y) * tl.load(column_shares + out_x)
    tl.store(out + at, total.to(out.dtype.element_ty), at < count)


@triton.jit
def normalise(
    x: tensor,
    out: tensor,
    weight: tensor,
    bias: tensor,
    apart: tensor,
    groups: tensor,
    repeats: tensor,
    eps: tensor,
    low: tensor,
    high: tensor,
    slope: tensor,
    LENGTH: constexpr,
    CENTRED: constexpr,
    ACTIVATION: constexpr,
    BLOCK: constexpr,
) -> None:
    """Each program normalises one line of `LENGTH` values, which lie `apart` elements apart.

    Lines take turns in `groups`, and `repeats` neighbours in a line share a weight and a bias.
    The mean is taken first, so that a large one cannot upset the variance.
    """
    line, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    first = line // apart * (apart * LENGTH) + line % apart
    sums, squares = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    if CENTRED:
        for start in range(0, LENGTH, BLOCK):
            place = start + lanes
            sums += tl.load(x + (first + place * apart), place < LENGTH, 0.0).to(tl.float32)
    mean = tl.sum(sums) / LENGTH
    for start in range(0, LENGTH, BLOCK):
        place = start + lanes
        gap = tl.load(x + (first + place * apart), place < LENGTH, 0.0).to(tl.float32) - mean
        squares += tl.where(place < LENGTH, gap * gap, 0.0)
    scale = 1 / tl.sqrt(tl.sum(squares) / LENGTH + eps)
    for start in range(0, LENGTH, BLOCK):
        place = start + lanes
        at, inside, gain = (
            first + place * apart,
            place < LENGTH,
            (line % groups * LENGTH + place) // repeats,
        )
        y = (tl.load(x + at, inside, 0.0).to(tl.float32) - mean) * scale
        if weight is not None:
            y *= tl.load(weight + gain, inside, 0.0)
        if bias is not None:
            y += tl.load(bias + gain, inside, 0.0)
        _store(y, at, inside, out, None, low, high, slope, ACTIVATION)
