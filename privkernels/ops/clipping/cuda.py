from .._gpu.cuda_streaming import streaming

clip_and_noise = streaming.clip_and_noise
sq_norms = streaming.sq_norms
weighted_sums = streaming.weighted_sums
