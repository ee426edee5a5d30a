// What the engine assumes of a processor: the sizes of its caches, and what things cost in cycles.
//
// They are constants, and not measured, because those marked "bits" decide the order of a sum.
// kernels/vector.hpp has the sizes that depend on the instruction set.
#pragma once

#include "base/range.hpp"

namespace fusemlp::machine {

// Sizes, in bytes.

constexpr Index kKilobyte = 1024;
constexpr Index kCacheLine = 64;
// What one working set may take of L2, which is at least twice this on current cores.
constexpr Index kL2Share = 256 * kKilobyte;
// Data beyond this does not stay in one core's L2.
constexpr Index kBeyondL2 = 768 * kKilobyte;
// Rows that lie further apart than this overrun the TLB when a kernel walks down them.
constexpr Index kFarStride = 2 * kKilobyte;
// Reads that must be on their way to hide the latency of memory.
constexpr Index kReadAhead = 4 * kKilobyte;
// The same, in scattered rows of a few cache lines.
constexpr Index kRowsAhead = 32;
// The buffers of a batch may take this much, or as much as the parameters if that is more.
constexpr Index kBatchBudget = 16 * kKilobyte * kKilobyte;
// Each shard of a batch has its own gradient, which must stay in L2 (bits).
constexpr Index kMostShardedModel = 256 * kKilobyte;

// Arithmetic, in cycles.

// Two multiply-adds start each cycle, and a sum can take its next term after 4.
constexpr Index kMultiplyAddsPerCycle = 2;
constexpr float kMultiplyAddLatency = 4;
// For each vector of a dense tile's row: half a cycle, and a little for the loads.
constexpr float kDenseTerm = 0.54F;
// Finding a nonzero and broadcasting it; and the least that a term takes when zeros are skipped.
constexpr float kSkippingOverhead = 0.8F;
constexpr float kSkippingLatency = 3.5F;
// A slice of 64 inputs moves its sums, and ends on a branch that cannot be predicted.
constexpr float kSkippingSlice = 20;
// For each vector: a ReLU or plain SGD; any other elementwise pass; an exponential or the like.
constexpr Index kCheapVector = 2;
constexpr Index kPlainVector = 4;
constexpr Index kSmoothVector = 20;
// For each row: a sum across lanes with a division; a look-up in a table; a gather and a cost.
constexpr Index kRowReduction = 15;
constexpr Index kLookUp = 10;
constexpr Index kRowOverhead = 20;
// Fetching a cache line from beyond L2.
constexpr Index kFarLine = 4;

// Arithmetic, in multiply-adds: a sum across lanes, and transposing a vector (bits).
constexpr Index kLaneSum = 8;
constexpr Index kTransposition = 6;

// Threads.

// A thread is worth its barriers with this many cycles of a step, and its start with this many of
// a call.
constexpr Index kStepCyclesPerThread = 8000;
constexpr Index kCallCyclesPerThread = 16000;
// The items that could cross between two cores in the time of a barrier.
constexpr Index kBarrierItems = 1024;
// The pauses of a waiting thread before it yields its core: a few microseconds.
constexpr Index kSpins = 300;
// Reading the clock takes 30 ns, so training does it once in this many cycles.
constexpr Index kCyclesBetweenClocks = 40000;

}  // namespace fusemlp::machine
