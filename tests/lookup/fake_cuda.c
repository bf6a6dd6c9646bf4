/* The part of the CUDA driver that finds cards, built against the real header. FAKE_CARDS says how many there are. */
#include <cuda.h>
#include <stdlib.h>
#include <string.h>

static const struct { const char *name; int major, minor, multiprocessors, shared_memory; } cards[] = {
    {"Tesla T4", 7, 5, 40, 65536},
    {"NVIDIA H100 80GB HBM3", 9, 0, 132, 232448},
    {"NVIDIA GeForce RTX 3060", 8, 6, 28, 101376},
    {"NVIDIA H100 80GB HBM3 MIG 1g.10gb", 9, 0, 16, 232448},
};

CUresult cuInit(unsigned flags) { return atoi(getenv("FAKE_CARDS")) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDeviceGetCount(int *count) { *count = atoi(getenv("FAKE_CARDS")); return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = ordinal; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice device) { strncpy(name, cards[device].name, size); return CUDA_SUCCESS; }
CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) { *bytes = (size_t)(10 + device) << 30; return CUDA_SUCCESS; }
CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) { memset(uuid->bytes, device, 16); return CUDA_SUCCESS; }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = cards[device].major; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = cards[device].minor; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = cards[device].multiprocessors; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = cards[device].shared_memory; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}
