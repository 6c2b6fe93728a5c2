/* A stand-in for libnvidia-ml.so.1, with NVML's signatures and struct layouts.
 *
 * Every call reads "<this library's path>.state" afresh: lines of "key value", which
 * tests/support/node.py writes. "fault.<GPU index or nvml>.<function or *>" holds the code to
 * return, or "hang" (until the line goes), or "crash".
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };
enum { P2P_NVLINK = 2, P2P_OK = 0, P2P_NOT_SUPPORTED = 5 };
enum { MAX_GPUS = 64, TEXT = 256 };

typedef int nvmlReturn_t;
typedef struct nvmlDevice_st { char unused; } *nvmlDevice_t;
typedef struct { unsigned long long total, free, used; } nvmlMemory_t;
typedef struct {
    char busIdLegacy[16];
    unsigned domain, bus, device, pciDeviceId, pciSubSystemId;
    char busId[32];
} nvmlPciInfo_t;

static struct nvmlDevice_st gpus[MAX_GPUS];

#define INDEX(device) ((int)((device) - gpus))
#define TRY(call) do { nvmlReturn_t code = (call); if (code) return code; } while (0)
#define ENTER(device) TRY(fault(INDEX(device), __func__))

/* Copies the key's value into `value`, which holds TEXT bytes. An absent key is NOT_SUPPORTED. */
static nvmlReturn_t get(char *value, const char *format, ...) {
    char key[TEXT], line[TEXT], path[4096];
    va_list arguments;
    va_start(arguments, format);
    int length = vsnprintf(key, sizeof key, format, arguments);
    va_end(arguments);

    Dl_info self;
    dladdr(gpus, &self);
    snprintf(path, sizeof path, "%s.state", self.dli_fname);
    FILE *state = fopen(path, "re");
    if (!state) return NOT_SUPPORTED;
    nvmlReturn_t code = NOT_SUPPORTED;
    while (code && fgets(line, sizeof line, state)) {
        if (strncmp(line, key, length) || line[length] != ' ') continue;
        line[strcspn(line, "\n")] = 0;
        strcpy(value, line + length + 1);
        code = SUCCESS;
    }
    fclose(state);
    return code;
}

static nvmlReturn_t fault(int index, const char *function) {
    char scope[16] = "nvml", value[TEXT];
    if (index >= 0) snprintf(scope, sizeof scope, "%d", index);
    while (!get(value, "fault.%s.%s", scope, function) || !get(value, "fault.%s.*", scope)) {
        if (!strcmp(value, "crash")) raise(SIGKILL);
        if (strcmp(value, "hang")) return atoi(value);
        usleep(20000);
    }
    return SUCCESS;
}

static nvmlReturn_t get_text(nvmlDevice_t device, const char *key, char *out, unsigned size) {
    char value[TEXT];
    TRY(get(value, "%d.%s", INDEX(device), key));
    if (strlen(value) >= size) return INSUFFICIENT_SIZE;
    strcpy(out, value);
    return SUCCESS;
}

static nvmlReturn_t get_number(nvmlDevice_t device, const char *key, unsigned *out) {
    char value[TEXT];
    TRY(get(value, "%d.%s", INDEX(device), key));
    *out = strtoul(value, NULL, 10);
    return SUCCESS;
}

static nvmlReturn_t get_link(nvmlDevice_t device, unsigned link, const char *key, char *value) {
    if (get(value, "%d.link0.active", INDEX(device))) return NOT_SUPPORTED;
    return get(value, "%d.link%u.%s", INDEX(device), link, key) ? INVALID_ARGUMENT : SUCCESS;
}

static void fill_pci(nvmlPciInfo_t *pci, const char *bus_id) {
    memset(pci, 0, sizeof *pci);
    sscanf(bus_id, "%x:%x:%x", &pci->domain, &pci->bus, &pci->device);
    snprintf(pci->busId, sizeof pci->busId, "%.31s", bus_id);
    snprintf(pci->busIdLegacy, sizeof pci->busIdLegacy, "%.15s", bus_id + 4);
}

nvmlReturn_t nvmlInitWithFlags(unsigned flags) { return fault(-1, "nvmlInit"); }
nvmlReturn_t nvmlInit_v2(void) { return nvmlInitWithFlags(0); }
nvmlReturn_t nvmlShutdown(void) { return SUCCESS; }
const char *nvmlErrorString(nvmlReturn_t code) { return code ? "Stand-in error" : "Success"; }

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned *count) {
    char value[TEXT];
    TRY(fault(-1, __func__));
    TRY(get(value, "count"));
    *count = atoi(value);
    return SUCCESS;
}

nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned index, nvmlDevice_t *device) {
    char value[TEXT];
    if (index >= MAX_GPUS || get(value, "%u.uuid", index)) return INVALID_ARGUMENT;
    ENTER(&gpus[index]);
    *device = &gpus[index];
    return SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUUID(nvmlDevice_t device, char *uuid, unsigned size) {
    ENTER(device);
    return get_text(device, "uuid", uuid, size);
}

nvmlReturn_t nvmlDeviceGetName(nvmlDevice_t device, char *name, unsigned size) {
    ENTER(device);
    return get_text(device, "name", name, size);
}

nvmlReturn_t nvmlDeviceGetMinorNumber(nvmlDevice_t device, unsigned *minor) {
    ENTER(device);
    return get_number(device, "minor", minor);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
    unsigned mib;
    ENTER(device);
    TRY(get_number(device, "memory_mib", &mib));
    memory->total = memory->free = (unsigned long long)mib << 20;
    memory->used = 0;
    return SUCCESS;
}

nvmlReturn_t nvmlDeviceGetPciInfo_v3(nvmlDevice_t device, nvmlPciInfo_t *pci) {
    char bus_id[TEXT];
    ENTER(device);
    TRY(get_text(device, "bus_id", bus_id, sizeof bus_id));
    fill_pci(pci, bus_id);
    return SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkState(nvmlDevice_t device, unsigned link, int *active) {
    char value[TEXT];
    ENTER(device);
    TRY(get_link(device, link, "active", value));
    *active = atoi(value);
    return SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemoteDeviceType(nvmlDevice_t device, unsigned link, int *type) {
    char value[TEXT];
    ENTER(device);
    TRY(get_link(device, link, "type", value));
    *type = atoi(value);
    return SUCCESS;
}

nvmlReturn_t nvmlDeviceGetNvLinkRemotePciInfo_v2(nvmlDevice_t device, unsigned link,
                                                 nvmlPciInfo_t *pci) {
    char bus_id[TEXT];
    ENTER(device);
    TRY(get_link(device, link, "bus_id", bus_id));
    fill_pci(pci, bus_id);
    return SUCCESS;
}

nvmlReturn_t nvmlDeviceGetP2PStatus(nvmlDevice_t a, nvmlDevice_t b, int capability, int *status) {
    char value[TEXT];
    ENTER(a);
    ENTER(b);
    int joined = !get(value, "%d.peer%d", INDEX(a), INDEX(b));
    *status = capability != P2P_NVLINK || joined ? P2P_OK : P2P_NOT_SUPPORTED;
    return SUCCESS;
}
