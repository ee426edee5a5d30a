// What the engine assumes of a processor: the sizes of its caches, and what things cost in cycles.
//
// These are constants, and are not measured, because some decide the order of a sum and so the bits
// of a result. kernels/vector.hpp has the sizes that depend on the instruction set.
#pragma once

#include "base/range.hpp"

namespace fusemlp::machine {

// Sizes, in bytes.

constexpr Index kKilobyte = 1024;
constexpr Index kCacheLine = 64;
// One working set may take this much of L2, which is at least twice as large on current cores.
constexpr Index kL2Share = 256 * kKilobyte;
// Data beyond this does not stay in one core's L2.
constexpr Index kBeyondL2 = 768 * kKilobyte;
// Rows that lie further apart than this overrun the TLB when a kernel walks down them.
constexpr Index kFarStride = 2 * kKilobyte;
// This many bytes must be prefetched to hide the latency of memory.
constexpr Index kReadAhead = 4 * kKilobyte;
// A sparse update prefetches the weights of this many inputs ahead.
constexpr Index kInputsAhead = 32;
// The buffers of a batch may take this much, or as much as the parameters if that is more.
constexpr Index kBatchBudget = 16 * kKilobyte * kKilobyte;
// Each shard of a batch has its own gradient, which must stay in L2. This decides the order of
// sums.
constexpr Index kMostShardedModel = 256 * kKilobyte;

// Arithmetic, in cycles.

// Two multiply-adds start each cycle, and a sum can take its next term after 4.
constexpr Index kMultiplyAddsPerCycle = 2;
constexpr float kMultiplyAddLatency = 4;
// A dense tile takes half a cycle for each vector of a term, and a little more for the loads.
constexpr float kDenseTerm = 0.54F;
// When zeros are skipped, these are the cost of finding and broadcasting a nonzero, and the least
// that a term takes.
constexpr float kSkippingOverhead = 0.8F;
constexpr float kSkippingLatency = 3.5F;
// A slice of 64 inputs moves its sums, and ends on a branch that cannot be predicted.
constexpr float kSkippingSlice = 20;
// These are the costs for each vector of a ReLU or plain SGD, of any other elementwise pass, and of
// a function such as the exponential.
constexpr Index kCheapVector = 2;
constexpr Index kPlainVector = 4;
constexpr Index kSmoothVector = 20;
// These are the costs for each row of a sum across lanes with a division, of a look-up in a table,
// and of gathering the row and computing its cost.
constexpr Index kRowReduction = 15;
constexpr Index kLookUp = 10;
constexpr Index kRowOverhead = 20;
// This is the cost for each vector of finding a length, rounding to integers and packing them. It
// chooses between floats and integers, and so decides the bits of a result.
constexpr float kRoundedVector = 5;
// This is the like cost for each product of sampling its operands and starting its passes.
constexpr float kRoundedProduct = 1800;
// This is the cost of fetching a cache line from beyond L2.
constexpr Index kFarLine = 4;

// A sum across lanes and the transposition of a vector cost as much as this many multiply-adds.
// These choose between kernels, and so decide the order of sums.
constexpr Index kLaneSum = 8;
constexpr Index kTransposition = 6;

// Threads.

// A thread is worth its barriers with this many cycles of a step, and its start with this many of
// a call.
constexpr Index kStepCyclesPerThread = 8000;
constexpr Index kCallCyclesPerThread = 16000;
// A thread's speed is worth measuring, which reads the clock at each barrier, with this many.
constexpr Index kCyclesToMeasureSpeed = 100000;
// With this many cycles for each thread, a step is about as long as a time slice of the scheduler.
constexpr Index kLongStep = 4'000'000;
// This many items could move between two cores in the time of a barrier.
constexpr Index kBarrierItems = 1024;
// Transposing an item takes this share of the time in which one moves between cores.
constexpr double kTransposedItem = 0.3;
// A cache line that another core wrote takes this many cycles to read, and to write again.
constexpr Index kCrossingLine = 20;
// A waiting thread pauses this many times, for a few microseconds, before it yields its core.
constexpr Index kSpins = 300;
// Reading the clock takes 30 ns, so training does it once in this many cycles.
constexpr Index kCyclesBetweenClocks = 40000;

}  // namespace fusemlp::machine
