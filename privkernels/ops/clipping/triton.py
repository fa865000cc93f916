from .._gpu.triton_streaming import streaming

clip_and_noise = streaming.clip_and_noise
clip_and_sum = streaming.clip_and_sum
sq_norms = streaming.sq_norms
weighted_sums = streaming.weighted_sums
