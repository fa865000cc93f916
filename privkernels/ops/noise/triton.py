from .._gpu.triton_streaming import streaming

add_noise, add_noise_from = streaming.add_noise, streaming.add_noise_from
