/* The few NVIDIA functions that must do more than report success. "Device" memory is the host's, and no
   kernel runs, so whatever a session computes is garbage. Trailing parameters that go unused are left out. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, OUT_OF_MEMORY = 2 };
#define DEVICE_BYTES ((size_t)8 << 30)
#define SAME_AS(function, other) int other() __attribute__((alias(#function)))

/* build.py makes these the bodies of all other functions, by their names. */
int stand_in_succeed(void) { return OK; }
const char *stand_in_describe(void) { return "an error of the stand-in libraries"; }
int stand_in_create(void **handle) { *handle = malloc(1); return OK; }

/* Each library counts its calls that would keep a GPU busy. */
static long calls;
int stand_in_count(void) { calls++; return OK; }
long stand_in_calls(void) { return calls; }

static int setting(const char *name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

/* With STAND_IN_LAUNCH_ERROR=209, every kernel fails to launch with that code. */
static int last_error;
int stand_in_launch(void) { calls++; return last_error = setting("STAND_IN_LAUNCH_ERROR", OK); }
const char *cudaGetErrorName(int error) { return error == 209 ? "cudaErrorNoKernelImageForDevice" : "cudaError"; }
int cudaGetLastError(void) { int error = last_error; last_error = OK; return error; }

/* The device. STAND_IN_SM=86 sets its compute capability, and STAND_IN_DRIVER_ERROR=35 puts it out of reach. */
int cudaGetDeviceCount(int *count) { *count = 1; return setting("STAND_IN_DRIVER_ERROR", OK); }
int cudaSetDevice(void) { return setting("STAND_IN_DRIVER_ERROR", OK); }
int cudaGetDevice(int *number) { *number = 0; return OK; }
int cudaRuntimeGetVersion(int *version) { *version = 13000; return OK; }
SAME_AS(cudaRuntimeGetVersion, cudaDriverGetVersion);
int cudaMemGetInfo(size_t *available, size_t *all) { *available = *all = DEVICE_BYTES; return OK; }
int cudaDeviceGetAttribute(int *value) { *value = 32; return OK; }

/* The start of CUDA 13's cudaDeviceProp. onnxruntime divides by several of these. */
struct properties {
    char name[256], identifiers[32];
    size_t memory, shared_memory;
    int registers, warp;
    size_t pitch;
    int block_threads, block[3], grid[3];
    size_t constant_memory;
    int major, minor;
    size_t texture_alignments[2];
    int processors;
    char unused[216];
    int processor_threads;
};

int cudaGetDeviceProperties(struct properties *device) {
    int capability = setting("STAND_IN_SM", 80);
    *device = (struct properties){
        .name = "stand-in", .memory = DEVICE_BYTES, .shared_memory = 48 << 10, .registers = 1 << 16, .warp = 32,
        .block_threads = 1024, .block = {1024, 1024, 64}, .grid = {INT32_MAX, UINT16_MAX, UINT16_MAX},
        .major = capability / 10, .minor = capability % 10, .processors = 64, .processor_threads = 2048,
    };
    return OK;
}

/* Memory. */
int cudaMalloc(void **memory, size_t size) {
    *memory = aligned_alloc(256, (size | 255) + 1);
    return *memory ? OK : OUT_OF_MEMORY;
}
SAME_AS(cudaMalloc, cudaMallocHost);
SAME_AS(cudaMalloc, cudaHostAlloc);
int cudaFree(void *memory) { free(memory); return OK; }
SAME_AS(cudaFree, cudaFreeHost);
int cudaMemcpy(void *target, const void *source, size_t size) { memmove(target, source, size); return stand_in_count(); }
SAME_AS(cudaMemcpy, cudaMemcpyAsync);
int cudaMemset(void *target, int byte, size_t size) { memset(target, byte, size); return stand_in_count(); }
SAME_AS(cudaMemset, cudaMemsetAsync);

/* Streams: all work is done at once, and none is being captured. */
int cudaLaunchHostFunc(void *stream, void (*callback)(void *), void *argument) { callback(argument); return OK; }
int cudaStreamIsCapturing(void *stream, int *is_capturing) { *is_capturing = 0; return OK; }

/* cuDNN. A Conv runs only if the search for an engine finds one. */
static long descriptors;
int cudnnBackendFinalize(void) { descriptors++; return OK; }
long stand_in_descriptors(void) { return descriptors; }
size_t cudnnGetVersion(void) { return 91400; }
int cudnnBackendCreateDescriptor(int kind, void **descriptor) { return stand_in_create(descriptor); }

int cudnnBackendGetAttribute(void *descriptor, int attribute, int type, int64_t capacity, int64_t *found, void *out) {
    enum { INT64 = 3, DESCRIPTOR = 15, INT32 = 23 };
    size_t width = type == INT64 ? sizeof(int64_t) : type == INT32 ? sizeof(int32_t) : 0;
    if (found) *found = width || type == DESCRIPTOR;
    if (out && capacity) memset(out, 0, width);
    return OK;
}
