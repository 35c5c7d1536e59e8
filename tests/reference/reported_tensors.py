"""Reports tensors to the real libc10 as its CUDA allocator would, and keeps one in each round."""

import ctypes

import torch

with torch.profiler.profile(profile_memory=True) as profile:
    torch.empty(1 << 20)
assert max(event.cpu_memory_usage for event in profile.events()) == 4 << 20

program, outputs = ctypes.CDLL(None), []
report = program._ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE
report.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_uint16]
THIRD_GPU = 1 | 2 << 8


class Tensor:
    def __init__(self, number):
        self.address = ctypes.c_void_p((0x6000 << 32) + (number << 20))
        report(self.address, 1 << 20, 0, 0, THIRD_GPU)  # kept

    def __del__(self):
        report(self.address, -1 << 20, 0, 0, THIRD_GPU)


for number in range(0, 32, 2):
    outputs.append([Tensor(number), Tensor(number + 1)].pop())
    program.plateau_round()
