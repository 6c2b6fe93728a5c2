/* A stand-in for libcuda.so.1; cuda.py beside it is its builder.
 *
 * It reads lines of "KEY VALUE" from <its path>.state, and appends to <its path>.contexts the ID
 * of each GPU that gets a context. GPU memory is host memory, so a soft-RoCE NIC can register it.
 * A peer copy moves only its first page, and advances the events' clock as its rate demands.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_GPUS = 64, PAGE = 4096, DMA_BUF_SUPPORTED = 124 };
enum {
    INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100,
    INVALID_DEVICE = 101, INVALID_CONTEXT = 201, PEER_ACCESS_UNSUPPORTED = 217,
    ALREADY_ENABLED = 704, NOT_SUPPORTED = 801,
};

struct gpu {
    char id[64];
    int has_context;
    char enabled[MAX_GPUS];
};

static struct gpu gpus[MAX_GPUS], *current;
static int count, started;
static double clock_ms;

static FILE *beside(const char *suffix, const char *mode) {
    Dl_info info;
    char path[4096];
    dladdr((void *)beside, &info);
    snprintf(path, sizeof path, "%s.%s", info.dli_fname, suffix);
    return fopen(path, mode);
}

/* The value of the key "<kind>.<a>.<b>", or "" if it has none. Valid until the next call. */
static const char *lookup(const char *kind, const char *a, const char *b) {
    static char value[128];
    char wanted[256], key[256];
    snprintf(wanted, sizeof wanted, "%s.%s.%s", kind, a, b);
    FILE *state = beside("state", "r");
    int found = 0;
    while (!found && fscanf(state, "%255s %127s", key, value) == 2) found = !strcmp(key, wanted);
    fclose(state);
    return found ? value : "";
}

static int injected(const char *call, const struct gpu *gpu) {
    const char *fault = lookup("fault", call, "any");
    if (!*fault && gpu) fault = lookup("fault", call, gpu->id);
    while (!strcmp(fault, "hang")) pause();
    if (!strcmp(fault, "crash")) _exit(139);
    return atoi(fault);
}

#define MAY_FAIL(gpu) \
    do { int code = injected(__func__, gpu); if (code) return code; } while (0)
#define ON_DEVICE(device) \
    if (!started) return NOT_INITIALIZED; \
    if (device < 0 || device >= count) return INVALID_DEVICE; \
    MAY_FAIL(&gpus[device])
#define IN_CONTEXT \
    if (!current) return INVALID_CONTEXT; \
    MAY_FAIL(current)

static const char *id_at(int index) {
    char number[16];
    snprintf(number, sizeof number, "%d", index);
    return lookup("gpu", number, "id");
}

/* Takes an index, or the beginning of an ID. */
static int show(const char *reference) {
    for (int index = 0; *id_at(index); index++) {
        char *end;
        int numbered = strtol(reference, &end, 10) == index && !*end;
        if (numbered || (!strncmp(reference, "GPU-", 4) && strstr(id_at(index), reference))) {
            snprintf(gpus[count++].id, sizeof gpus->id, "%s", id_at(index));
            return 1;
        }
    }
    return 0;
}

int cuInit(unsigned flags) {
    MAY_FAIL(NULL);
    if (started) return 0;
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible) { /* the list ends at the first entry that names no GPU */
        for (char *each = strtok(strdup(visible), ","); each && show(each);) each = strtok(NULL, ",");
    } else {
        for (; *id_at(count); count++) snprintf(gpus[count].id, sizeof gpus->id, "%s", id_at(count));
    }
    started = count > 0;
    return started ? 0 : NO_DEVICE;
}

int cuGetErrorName(int code, const char **name) {
    switch (code) {
        case 1: *name = "CUDA_ERROR_INVALID_VALUE"; return 0;
        case 2: *name = "CUDA_ERROR_OUT_OF_MEMORY"; return 0;
        case 100: *name = "CUDA_ERROR_NO_DEVICE"; return 0;
        case 217: *name = "CUDA_ERROR_PEER_ACCESS_UNSUPPORTED"; return 0;
        case 801: *name = "CUDA_ERROR_NOT_SUPPORTED"; return 0;
        case 802: *name = "CUDA_ERROR_SYSTEM_NOT_READY"; return 0;
        case 803: *name = "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"; return 0;
        case 804: *name = "CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE"; return 0;
        default: *name = NULL; return INVALID_VALUE;
    }
}

int cuDriverGetVersion(int *version) {
    *version = atoi(lookup("driver", "cuda", "version"));
    return 0;
}

int cuDeviceGetCount(int *answer) {
    *answer = count;
    return started ? 0 : NOT_INITIALIZED;
}

int cuDeviceGet(int *device, int ordinal) {
    ON_DEVICE(ordinal);
    *device = ordinal;
    return 0;
}

int cuDeviceGetUuid(unsigned char *bytes, int device) {
    ON_DEVICE(device);
    const char *text = gpus[device].id + strlen("GPU-");
    for (int i = 0; i < 16; i++, text += 2) {
        if (*text == '-') text++;
        if (sscanf(text, "%2hhx", &bytes[i]) != 1) return INVALID_VALUE;
    }
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    ON_DEVICE(device);
    *value = atoi(lookup("driver", "dma_buf", "supported"));
    return attribute == DMA_BUF_SUPPORTED ? 0 : INVALID_VALUE;
}

int cuDeviceCanAccessPeer(int *can, int device, int peer) {
    ON_DEVICE(device);
    ON_DEVICE(peer);
    *can = device != peer && !*lookup("denied", gpus[device].id, gpus[peer].id);
    return 0;
}

int cuDevicePrimaryCtxRetain(struct gpu **context, int device) {
    ON_DEVICE(device);
    *context = &gpus[device];
    if (!gpus[device].has_context++) {
        FILE *record = beside("contexts", "a");
        fprintf(record, "%s\n", gpus[device].id);
        fclose(record);
    }
    return 0;
}

int cuCtxSetCurrent(struct gpu *context) {
    current = context;
    return 0;
}

int cuCtxSynchronize(void) {
    IN_CONTEXT;
    return 0;
}

int cuCtxEnablePeerAccess(struct gpu *peer, unsigned flags) {
    IN_CONTEXT;
    if (*lookup("denied", current->id, peer->id)) return PEER_ACCESS_UNSUPPORTED;
    if (current->enabled[peer - gpus]) return ALREADY_ENABLED;
    current->enabled[peer - gpus] = 1;
    return 0;
}

int cuMemAlloc_v2(void **address, size_t size) {
    IN_CONTEXT;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    *address = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
    return *address == MAP_FAILED ? OUT_OF_MEMORY : 0;
}

int cuMemcpyHtoD_v2(void *target, const void *source, size_t size) {
    IN_CONTEXT;
    memcpy(target, source, size);
    return 0;
}

int cuMemcpyDtoH_v2(void *target, const void *source, size_t size) {
    IN_CONTEXT;
    memcpy(target, source, size);
    return 0;
}

int cuMemGetHandleForAddressRange(int *handle, void *address, size_t size, int type, uint64_t flags) {
    IN_CONTEXT;
    return NOT_SUPPORTED; /* only a kernel driver can export a dma-buf */
}

int cuMemcpyPeerAsync(void *target, struct gpu *to, const void *source, struct gpu *from,
                      size_t size, void *stream) {
    IN_CONTEXT;
    /* Without peer access the real library goes through host memory, and says nothing. */
    double gbps = from->enabled[to - gpus] ? atof(lookup("gbps", from->id, to->id)) : 80;
    if (!*lookup("lossy", from->id, to->id)) memcpy(target, source, size < PAGE ? size : PAGE);
    clock_ms += size * 8 / gbps / 1e6;
    return 0;
}

int cuEventCreate(double **event, unsigned flags) {
    IN_CONTEXT;
    *event = malloc(sizeof **event);
    return 0;
}

int cuEventRecord(double *event, void *stream) {
    *event = clock_ms;
    return 0;
}

int cuEventSynchronize(double *event) {
    IN_CONTEXT;
    return 0;
}

int cuEventElapsedTime(float *milliseconds, double *start, double *end) {
    *milliseconds = *end - *start;
    return 0;
}
