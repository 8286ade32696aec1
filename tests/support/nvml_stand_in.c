/* Stands in for libnvidia-ml.so.1, with the driver's own structs, units and error codes.
 * A test sets each figure, or makes a function fail, through the stand_in_* functions. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned int uint;
typedef unsigned long long u64;

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9 };
enum { MOST_GPUS = 8, MOST_ENTRIES = 64 };

typedef struct { char key[64]; double value; } Entry;
typedef struct { char name[96]; Entry entries[MOST_ENTRIES]; int count; } Gpu;

static Gpu gpus[MOST_GPUS], driver;
static int users;
static pid_t owner; /* A forked child must initialise again. */

static Entry *find(Gpu *gpu, const char *key) {
    for (int i = 0; i < gpu->count; i++)
        if (!strcmp(gpu->entries[i].key, key)) return &gpu->entries[i];
    return NULL;
}

static double get(Gpu *gpu, const char *key) {
    Entry *entry = find(gpu, key);
    return entry ? entry->value : 0;
}

static double numbered(Gpu *gpu, const char *key, uint index) {
    char full[64];
    snprintf(full, sizeof full, "%s%u", key, index);
    return get(gpu, full);
}

void stand_in_set(int index, const char *key, double value) {
    Gpu *gpu = index < 0 ? &driver : &gpus[index];
    Entry *entry = find(gpu, key);
    if (entry) { entry->value = value; return; }
    snprintf(gpu->entries[gpu->count].key, 64, "%s", key);
    gpu->entries[gpu->count].value = value;
    gpu->count++;
}

void stand_in_name(int index, const char *name) { snprintf(gpus[index].name, 96, "%s", name); }
void stand_in_reset(void) { memset(gpus, 0, sizeof gpus); memset(&driver, 0, sizeof driver); }

/* A function's own name, as a key, holds the code that it fails with. */
static int check(Gpu *gpu, const char *function) {
    while (get(&driver, "hang")) usleep(1000);
    if (!users || owner != getpid()) return UNINITIALIZED;
    return get(gpu, "fail_all") ? (int)get(gpu, "fail_all") : (int)get(gpu, function);
}
#define CHECK(gpu) do { int code = check(gpu, __func__); if (code) return code; } while (0)
#define FIGURE(function, type, key) \
    int function(Gpu *gpu, type *out) { CHECK(gpu); *out = (type)get(gpu, key); return OK; }

const char *nvmlErrorString(int code) { return "stand-in error"; }

int nvmlInitWithFlags(uint flags) {
    if (!find(&driver, "count")) return DRIVER_NOT_LOADED;
    if (get(&driver, __func__)) return (int)get(&driver, __func__);
    if (owner != getpid()) users = 0;
    owner = getpid();
    users++;
    return OK;
}
int nvmlShutdown(void) { return users ? (users--, OK) : UNINITIALIZED; }
int nvmlDeviceGetCount_v2(uint *count) { CHECK(&driver); *count = get(&driver, "count"); return OK; }
int nvmlDeviceGetHandleByIndex_v2(uint index, Gpu **out) { CHECK(&gpus[index]); *out = &gpus[index]; return OK; }
int nvmlDeviceGetName(Gpu *gpu, char *out, uint size) { CHECK(gpu); snprintf(out, size, "%s", gpu->name); return OK; }
int nvmlDeviceGetUUID(Gpu *gpu, char *out, uint size) {
    CHECK(gpu);
    snprintf(out, size, "GPU-%08d-0000-0000-0000-000000000000", (int)(gpu - gpus));
    return OK;
}

FIGURE(nvmlDeviceGetMemoryBusWidth, uint, "bus_bits")
FIGURE(nvmlDeviceGetMaxPcieLinkGeneration, uint, "max_generation")
FIGURE(nvmlDeviceGetMaxPcieLinkWidth, uint, "max_width")
FIGURE(nvmlDeviceGetCurrPcieLinkGeneration, uint, "generation")
FIGURE(nvmlDeviceGetCurrPcieLinkWidth, uint, "width")
FIGURE(nvmlDeviceGetVirtualizationMode, uint, "virtualization")
FIGURE(nvmlDeviceGetCurrentClocksEventReasons, u64, "reasons")
FIGURE(nvmlDeviceGetCurrentClocksThrottleReasons, u64, "reasons")

int nvmlDeviceGetMaxClockInfo(Gpu *gpu, uint kind, uint *mhz) {
    CHECK(gpu);
    *mhz = get(gpu, kind == 2 ? "memory_mhz" : "max_sm_mhz");
    return OK;
}
int nvmlDeviceGetClockInfo(Gpu *gpu, uint kind, uint *mhz) {
    CHECK(gpu);
    *mhz = get(gpu, kind == 2 ? "memory_mhz" : "sm_mhz");
    return OK;
}
int nvmlDeviceGetMigMode(Gpu *gpu, uint *now, uint *pending) { CHECK(gpu); *now = *pending = get(gpu, "mig"); return OK; }
int nvmlDeviceGetPcieThroughput(Gpu *gpu, uint counter, uint *kib_per_s) {
    CHECK(gpu);
    *kib_per_s = get(gpu, counter == 1 ? "rx_bytes_per_s" : "tx_bytes_per_s") / 1024;
    return OK;
}

typedef struct { u64 total, free, used; } Memory;
int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *out) {
    CHECK(gpu);
    *out = (Memory){get(gpu, "total"), get(gpu, "total") - get(gpu, "used"), get(gpu, "used")};
    return OK;
}

typedef struct { uint gpu, memory; } Utilization;
int nvmlDeviceGetUtilizationRates(Gpu *gpu, Utilization *out) {
    CHECK(gpu);
    *out = (Utilization){get(gpu, "busy_percent"), get(gpu, "memory_busy_percent")};
    return OK;
}

static int sized(Gpu *gpu, void *buffer, uint *count) {
    uint room = buffer ? *count : 0;
    *count = get(gpu, "processes");
    return room < *count ? INSUFFICIENT_SIZE : OK;
}

typedef struct { uint pid; u64 used; uint gpu_instance, compute_instance; } Process;
int nvmlDeviceGetComputeRunningProcesses_v3(Gpu *gpu, uint *count, Process *out) {
    CHECK(gpu);
    if (sized(gpu, out, count)) return INSUFFICIENT_SIZE;
    for (uint i = 0; i < *count; i++) {
        double used = numbered(gpu, "bytes", i);
        out[i] = (Process){numbered(gpu, "pid", i), used < 0 ? ~0ULL : (u64)used, ~0U, ~0U};
    }
    return OK;
}

typedef struct { uint pid; u64 time_us; uint sm, memory, encoder, decoder; } ProcessSample;
int nvmlDeviceGetProcessUtilization(Gpu *gpu, ProcessSample *out, uint *count, u64 since_us) {
    CHECK(gpu);
    if (!get(gpu, "processes")) return NOT_FOUND;
    if (sized(gpu, out, count)) return INSUFFICIENT_SIZE;
    for (uint i = 0; i < *count; i++)
        out[i] = (ProcessSample){numbered(gpu, "pid", i), since_us + 1, numbered(gpu, "percent", i)};
    return OK;
}

typedef struct { uint version, supported; } GpmSupport;
typedef struct { uint id; int code; double value; char *names[3]; } GpmMetric;
typedef struct { uint version, count; Gpu **first, **second; GpmMetric metrics[1]; } GpmQuery;

int nvmlGpmQueryDeviceSupport(Gpu *gpu, GpmSupport *out) { CHECK(gpu); out->supported = get(gpu, "gpm"); return OK; }
int nvmlGpmSampleAlloc(Gpu ***sample) { *sample = calloc(1, sizeof(Gpu *)); return OK; }
int nvmlGpmSampleFree(Gpu **sample) { free(sample); return OK; }
int nvmlGpmSampleGet(Gpu *gpu, Gpu **sample) { CHECK(gpu); *sample = gpu; return OK; }
int nvmlGpmMetricsGet(GpmQuery *query) {
    Gpu *gpu = *query->second;
    if (query->version != 1 || !gpu || *query->first != gpu || query->first == query->second) return INVALID_ARGUMENT;
    CHECK(gpu);
    double peak = get(gpu, "bus_bits") / 8 * get(gpu, "memory_mhz") * 2e6;
    for (GpmMetric *metric = query->metrics; metric < query->metrics + query->count; metric++) {
        metric->code = OK;
        if (metric->id == 10) metric->value = 100 * get(gpu, "hbm_bytes_per_s") / peak;
        else if (metric->id == 20) metric->value = get(gpu, "tx_bytes_per_s") / (1 << 20);
        else if (metric->id == 21) metric->value = get(gpu, "rx_bytes_per_s") / (1 << 20);
        else metric->code = NOT_SUPPORTED;
    }
    return OK;
}
