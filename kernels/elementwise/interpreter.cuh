// An interpreter for elementwise ops: a `Chain` that reads its program from memory, so one kernel serves all.
//
// A compiled model carries it for the rare chain that has no precompiled kernel. Each thread takes one
// element through the program, and instruction n leaves its result, as raw bits, in register n. Arithmetic
// goes through three generated steps: widen the operands, compute, and round to the result's type. That gives
// the same bits as the chain's own kernel, a few times more slowly.
//
// Needs: RANK, MAX_OPERANDS, MAX_INSTRUCTIONS, INSTRUCTION_FIELDS, step, and the values of an instruction's
// kind.
#pragma once

#include "elementwise/chain.cuh"

struct Instruction {
  i64 kind;
  i64 a, b, c;  // registers; for a load, the operand and its size; for an immediate, its bits
  i64 widen, compute, round;
};
static_assert(sizeof(Instruction) == INSTRUCTION_FIELDS * sizeof(i64));

template <class T>
__device__ inline u64 bits_of(T value) {
  u64 bits = 0;
  memcpy(&bits, &value, sizeof(T));
  return bits;
}

template <class T>
__device__ inline T from_bits(u64 bits) {
  T value;
  memcpy(&value, &bits, sizeof(T));
  return value;
}

__device__ __noinline__ u64 step(int code, u64 a, u64 b);

struct Chain {
  Strided<const u8, RANK> operands[MAX_OPERANDS];  // strides are in bytes
  Strided<u8, RANK> result;
  Size result_bytes;
  Ptr<const Instruction> program;
  Size length;
  Check first_check;  // a REQUIRE adds its `c` to the id

  template <class Sums>
  __device__ void run(const Position<RANK, 1>& at, Sums) const {
    const Instruction* instructions = program;
    const int count = length;
    u64 registers[MAX_INSTRUCTIONS];
    for (int n = 0; n < count; ++n) registers[n] = execute(instructions[n], registers, at);
    store(at.locate(result), registers[count - 1]);
  }

  __device__ u64 execute(const Instruction it, const u64* registers, const Position<RANK, 1>& at) const {
    if (it.kind == IMMEDIATE) return it.a;
    if (it.kind == LOAD) return load(at.locate(operands[it.a]), it.b);
    const u64 a = registers[it.a], b = registers[it.b];
    if (it.kind == WHERE) return a ? b : registers[it.c];
    const u64 wide = step(it.widen, a, 0);
    if (it.kind == COMPUTE) return step(it.round, step(it.compute, wide, step(it.widen, b, 0)), 0);
    if (!b) Check{first_check.id + it.c, first_check.record}.fail(wide);
    return b ? a : 0;
  }

  __device__ static u64 load(const u8* source, int bytes) {
    if (bytes == 8) return *reinterpret_cast<const u64*>(source);
    if (bytes == 4) return *reinterpret_cast<const u32*>(source);
    return bytes == 2 ? *reinterpret_cast<const u16*>(source) : *source;
  }

  __device__ void store(u8* target, u64 bits) const {
    const int bytes = result_bytes;
    if (bytes == 8) *reinterpret_cast<u64*>(target) = bits;
    if (bytes == 4) *reinterpret_cast<u32*>(target) = bits;
    if (bytes == 2) *reinterpret_cast<u16*>(target) = bits;
    if (bytes == 1) *target = bits;
  }
};
