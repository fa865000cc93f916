from .._gpu.cuda_streaming import streaming

add_noise = streaming.add_noise
