from .._gpu.triton_streaming import streaming

add_noise = streaming.add_noise
