// The C names of the functions that Zig keeps in its own library, where it has dropped musl's.
const math = @import("std").math;

export fn acos(x: f64) f64 {
    return math.acos(x);
}

export fn asin(x: f64) f64 {
    return math.asin(x);
}

export fn atan(x: f64) f64 {
    return math.atan(x);
}

extern fn exp(x: f64) f64;

export fn cosh(x: f64) f64 {
    if (comptime !@import("builtin").cpu.arch.isNvptx()) return math.cosh(x);
    // Zig's uses @exp, which LLVM cannot turn into a call on a GPU.
    const root = exp(@abs(x) / 2);
    return 0.5 * root * root + 0.5 / root / root;
}

export fn hypot(x: f64, y: f64) f64 {
    return math.hypot(x, y);
}

export fn log1p(x: f64) f64 {
    return math.log1p(x);
}

export fn tanh(x: f64) f64 {
    return math.tanh(x);
}
