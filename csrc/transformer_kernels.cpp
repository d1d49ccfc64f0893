// The dispatch table of the int8 transformer kernels for one instruction set. See cpu_kernels.cpp.
#include "transformer/branches.h"
#include "transformer/token_merging.h"

namespace sdm {

extern const TransformerKernels SDM_KERNELS = {pack_weights, run_branch<AttentionBranch, AttentionParams>,
                                               run_branch<MlpBranch, BranchParams>, merge_tokens};

}  // namespace sdm
