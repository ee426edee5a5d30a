// Every kind of stage. Each is defined beside its class.
#pragma once

#include "base/registry.hpp"
#include "layers/stage.hpp"

namespace fusemlp::kinds {

extern const StageKind kActivation, kActivationSlope, kAffine, kBatchNorm, kBranch,
    kCategoryEmbedding, kClip, kConcatenation, kDropout, kFork, kGate, kGridEmbedding, kJoin,
    kLayerNorm, kMaxout, kNumberEmbedding, kPrelu, kQuantizedAffine, kRmsNorm, kScale, kSoftmax,
    kTaylorActivation, kTaylorCollect, kTaylorColumns, kTaylorGate, kTaylorNorm, kTaylorSeed,
    kTaylorSoftmax, kTaylorStandardize;

// Finds a kind by the name that Python gives it.
inline const StageKind& named(std::string_view name) {
  for (const StageKind* kind : {&kActivation,
                                &kAffine,
                                &kBatchNorm,
                                &kBranch,
                                &kCategoryEmbedding,
                                &kClip,
                                &kConcatenation,
                                &kDropout,
                                &kFork,
                                &kGate,
                                &kGridEmbedding,
                                &kJoin,
                                &kLayerNorm,
                                &kMaxout,
                                &kNumberEmbedding,
                                &kPrelu,
                                &kQuantizedAffine,
                                &kRmsNorm,
                                &kScale,
                                &kSoftmax,
                                &kTaylorActivation,
                                &kTaylorCollect,
                                &kTaylorColumns,
                                &kTaylorGate,
                                &kTaylorNorm,
                                &kTaylorSeed,
                                &kTaylorSoftmax,
                                &kTaylorStandardize}) {
    if (kind->name == name) return *kind;
  }
  throw_unknown_name(name);
}

}  // namespace fusemlp::kinds
