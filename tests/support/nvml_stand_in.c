/* Stands in for libnvidia-ml.so.1, with the driver's own structs, units and error codes.
 * A test sets each figure, or makes a function fail, through the stand_in_* functions. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

typedef unsigned int uint;
typedef unsigned long long u64;

enum { OK, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND = 6, INSUFFICIENT_SIZE, DRIVER_NOT_LOADED = 9 };
enum { NO_PERMISSION = 4, MOST_GPUS = 16, MOST_ENTRIES = 64, ALL_LINKS = -1 };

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
    snprintf(out, size, "%s-%08d-0000-0000-0000-000000000000", get(gpu, "instance") ? "MIG" : "GPU", (int)(gpu - gpus));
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
    return *mhz ? OK : NOT_SUPPORTED;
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

int nvmlDeviceGetMaxMigDeviceCount(Gpu *gpu, uint *count) { CHECK(gpu); *count = get(gpu, "mig") ? 7 : 0; return OK; }
int nvmlDeviceGetGpuInstanceId(Gpu *gpu, uint *id) { CHECK(gpu); *id = gpu - gpus; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(Gpu *gpu, uint index, Gpu **out) {
    CHECK(gpu);
    *out = &gpus[(int)numbered(gpu, "instance", index)];
    return *out == gpus ? NOT_FOUND : OK;
}

int nvmlDeviceGetNvLinkState(Gpu *gpu, uint link, uint *active) {
    CHECK(gpu);
    if (!find(gpu, "nvlinks") || get(gpu, "mig")) return NOT_SUPPORTED;
    *active = link < get(gpu, "nvlinks");
    return link < 18 ? OK : INVALID_ARGUMENT;
}
int nvmlDeviceGetP2PStatus(Gpu *gpu, Gpu *other, uint capability, uint *status) {
    CHECK(gpu);
    int linked = get(gpu, "nvlinks") && get(other, "nvlinks");
    *status = linked ? 0 : capability == 2 ? 5 : get(gpu, "p2p_status");
    return OK;
}

typedef struct { uint id, scope; long long time_us, latency_us; uint type, code; union { uint narrow; u64 wide; }; } Field;
int nvmlDeviceGetFieldValues(Gpu *gpu, int count, Field *fields) {
    CHECK(gpu);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    for (Field *field = fields; field < fields + count; field++) {
        field->code = get(gpu, "nvlinks") ? OK : NOT_SUPPORTED;
        field->wide = ~0ULL;
        if (field->id == 90) field->type = 1, field->narrow = get(gpu, "nvlink_mb_per_s");
        else if (field->id == 138 || field->id == 139) {
            double rate = get(gpu, field->id == 139 ? "nvlink_rx_bytes_per_s" : "nvlink_tx_bytes_per_s");
            double links = field->scope == (uint)ALL_LINKS ? 1 : get(gpu, "nvlinks");
            field->type = 3, field->wide = links ? rate / links * (now.tv_sec + now.tv_nsec / 1e9) / 1024 : 0;
        } else field->code = NOT_SUPPORTED;
    }
    return OK;
}

typedef struct { u64 total, free, used; } Memory;
int nvmlDeviceGetMemoryInfo(Gpu *gpu, Memory *out) {
    CHECK(gpu);
    if (get(gpu, "mig") && !get(&driver, "privileged")) return NO_PERMISSION;
    *out = (Memory){get(gpu, "total"), get(gpu, "total") - get(gpu, "used"), get(gpu, "used")};
    return OK;
}

typedef struct { uint gpu, memory; } Utilization;
int nvmlDeviceGetUtilizationRates(Gpu *gpu, Utilization *out) {
    CHECK(gpu);
    if (get(gpu, "mig") || get(gpu, "instance")) return NOT_SUPPORTED;
    *out = (Utilization){get(gpu, "busy_percent"), get(gpu, "memory_busy_percent")};
    return OK;
}

/* A process's kind is 0 for CUDA, 1 for graphics, and 2 for a client of MPS. */
typedef struct { uint pid; u64 used; uint gpu_instance, compute_instance; } Process;
static int listed(Gpu *gpu, int kind, uint *count, Process *out) {
    if (get(gpu, "mig") && !get(&driver, "privileged")) return NO_PERMISSION;
    uint room = out ? *count : 0;
    *count = 0;
    for (uint i = 0; i < get(gpu, "processes"); i++) {
        double used = numbered(gpu, "bytes", i);
        if (numbered(gpu, "kind", i) == kind && (*count)++ < room)
            out[*count - 1] = (Process){numbered(gpu, "pid", i), used < 0 ? ~0ULL : (u64)used, ~0U, ~0U};
    }
    return room < *count ? INSUFFICIENT_SIZE : OK;
}
#define PROCESSES(function, kind) \
    int function(Gpu *gpu, uint *count, Process *out) { CHECK(gpu); return listed(gpu, kind, count, out); }
PROCESSES(nvmlDeviceGetComputeRunningProcesses_v3, 0)
PROCESSES(nvmlDeviceGetGraphicsRunningProcesses_v3, 1)
PROCESSES(nvmlDeviceGetMPSComputeRunningProcesses_v3, 2)

/* Only a process that worked has a sample. */
typedef struct { uint pid; u64 time_us; uint sm, memory, encoder, decoder; } ProcessSample;
int nvmlDeviceGetProcessUtilization(Gpu *gpu, ProcessSample *out, uint *count, u64 since_us) {
    CHECK(gpu);
    if (get(gpu, "mig") || get(gpu, "instance")) return NOT_SUPPORTED;
    if (!out) return *count = MOST_ENTRIES, INSUFFICIENT_SIZE;
    *count = 0;
    for (uint i = 0; i < get(gpu, "processes"); i++)
        if (numbered(gpu, "percent", i))
            out[(*count)++] = (ProcessSample){numbered(gpu, "pid", i), since_us + 1, numbered(gpu, "percent", i)};
    return *count ? OK : NOT_FOUND;
}

typedef struct { uint version, supported; } GpmSupport;
typedef struct { uint id; int code; double value; char *names[3]; } GpmMetric;
typedef struct { uint version, count; Gpu **first, **second; GpmMetric metrics[1]; } GpmQuery;

int nvmlGpmQueryDeviceSupport(Gpu *gpu, GpmSupport *out) { CHECK(gpu); out->supported = get(gpu, "gpm"); return OK; }
int nvmlGpmSampleAlloc(Gpu ***sample) { *sample = calloc(1, sizeof(Gpu *)); return OK; }
int nvmlGpmSampleFree(Gpu **sample) { free(sample); return OK; }
int nvmlGpmSampleGet(Gpu *gpu, Gpu **sample) { CHECK(gpu); *sample = gpu; return OK; }
int nvmlGpmMigSampleGet(Gpu *gpu, uint instance, Gpu **sample) { CHECK(gpu); *sample = &gpus[instance]; return OK; }
int nvmlGpmMetricsGet(GpmQuery *query) {
    Gpu *gpu = *query->second;
    if (query->version != 1 || !gpu || *query->first != gpu || query->first == query->second) return INVALID_ARGUMENT;
    CHECK(gpu);
    double peak = get(gpu, "bus_bits") / 8 * get(gpu, "memory_mhz") * 2e6;
    for (GpmMetric *metric = query->metrics; metric < query->metrics + query->count; metric++) {
        metric->code = OK;
        if (metric->id == 1) metric->value = get(gpu, "busy_percent");
        else if (get(gpu, "instance")) metric->code = NOT_SUPPORTED;
        else if (metric->id == 60) metric->value = get(gpu, "nvlink_rx_bytes_per_s") / (1 << 20);
        else if (metric->id == 61) metric->value = get(gpu, "nvlink_tx_bytes_per_s") / (1 << 20);
        else if (metric->id == 10) metric->value = 100 * get(gpu, "hbm_bytes_per_s") / peak;
        else if (metric->id == 20) metric->value = get(gpu, "tx_bytes_per_s") / (1 << 20);
        else if (metric->id == 21) metric->value = get(gpu, "rx_bytes_per_s") / (1 << 20);
        else metric->code = NOT_SUPPORTED;
    }
    return OK;
}
