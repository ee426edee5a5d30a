// Every kind of stage. Each is defined beside its class.
#pragma once

#include "base/registry.hpp"
#include "layers/stage.hpp"

namespace fusemlp::kinds {

extern const StageKind kActivation, kActivationSlope, kAffine, kCategoryEmbedding, kClip, kDropout,
    kFork, kGridEmbedding, kJoin, kLayerNorm, kMaxout, kNumberEmbedding, kPrelu, kScale, kSoftmax;

// The kinds that Python may name.
inline const StageKind& named(std::string_view name) {
  for (const StageKind* kind :
       {&kActivation, &kAffine, &kCategoryEmbedding, &kClip, &kDropout, &kFork, &kGridEmbedding,
        &kJoin, &kLayerNorm, &kMaxout, &kNumberEmbedding, &kPrelu, &kScale, &kSoftmax}) {
    if (kind->name == name) return *kind;
  }
  refuse_name(name);
}

}  // namespace fusemlp::kinds
