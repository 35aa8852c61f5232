"""Why a spec does harm, which arithmetic is cheapest, and how fast the kernels are."""
