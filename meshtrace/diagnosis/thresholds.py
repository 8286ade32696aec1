"""Every threshold that a rule uses, each with its physical reason."""

# Bandwidth

# A CPU overlaps loads with arithmetic, so a kernel that only waits for memory comes within a quarter of a
# plain streaming read. Well below that, the cores set the pace. In between, both do, and we do not choose.
DRAM_SATURATED_SHARE = 0.72
DRAM_UNSATURATED_SHARE = 0.65

# A GPU step is hundreds of short kernels that each ramp up and drain, so good ones reach 55 to 85% of the
# pins' rate. From half of what is attainable, moving the bytes is most of the step whatever the kernel does.
HBM_SATURATED_SHARE = 0.5
HBM_UNSATURATED_SHARE = 0.45
# Refresh and bus turnaround keep even a plain copy about a tenth below the pins' rate.
HBM_ATTAINABLE_OF_PEAK = 0.9

# Caches hold some of the weights and a calibration is good to about a tenth. Beyond this an input is wrong.
IMPOSSIBLE_SHARE_OF_CEILING = 1.2
# A model must be a few times the last-level cache before most of its reads have to reach DRAM.
CACHE_MULTIPLE = 2
# Fewer steps than this are dominated by warm-up and by the granularity of the engine's timer.
FEWEST_STEPS = 4

# PCIe

# PCIe is 10 to 100 times slower than HBM, so a few percent of the weights cost as much as all the rest.
STREAMED_WEIGHT_SHARE = 0.03
# Launch commands, inputs and activations stay well below this for a step.
STREAMED_STEP_BYTES = 64e6
# Weights flow one way. The exchanges of tensor parallelism flow equally in both.
STREAMED_RX_TO_TX = 3
# A load that feeds the GPU more slowly than even a virtualised link can is waiting for the disk or the CPU.
UPLOAD_BYTES_PER_S = 2e9
# With a measured ceiling: the bus is then occupied for most of the time.
UPLOAD_SHARE_OF_CEILING = 0.5
# Below this, a link may be resting at a lower generation by design.
LOADED_LINK_BYTES_PER_S = 2e8

# The GPU

# The driver averages utilisation over up to a second, so earlier readings describe what came before.
UTILISATION_LAG_S = 1.0
GPU_BUSY_SHARE = 0.7  # Closing every gap between kernels would gain under a third.
GPU_WAITING_SHARE = 0.5  # The gaps are most of the step.
GPU_IDLE_SHARE = 0.02  # The work cannot be on this GPU.
# Another process with this share of the GPU's time distorts every figure of the whole device.
NEIGHBOUR_BUSY_SHARE = 0.1
# Data-centre cards run at their power cap by design, down to a little over half of the boost clock.
POWER_CAPPED_CLOCK_SHARE = 0.5
# Heat and the hardware brake are faults. They matter once they take a quarter of the clock.
SLOWED_CLOCK_SHARE = 0.75
# HBM is at least four times as fast as DRAM, so this share of the weights on the CPU is most of the step.
OFFLOADED_SHARE = 0.2
# A driver context and scratch buffers take this little, with every layer on the CPU.
CONTEXT_ONLY_SHARE = 0.05
# The next larger batch or longer context no longer fits.
HBM_NEARLY_FULL_SHARE = 0.95

# The CPU

# An engine's threads meet at a barrier after each operation, so one that waits for a core stalls them all.
# From this many thread-seconds of waiting in a second, the stalls are a large part of the phase.
RUN_QUEUE_S_PER_S = 0.35
# That holds where other work takes this much of a core. With no neighbour, it is the engine's helper threads
# that wait, behind its own spinning workers. That stalls nothing until a whole worker is without a core.
NEIGHBOUR_CORES = 0.3
OWN_RUN_QUEUE_S_PER_S = 1.0
# Many threads that each wait for a moment add up to the above without stalling anything for long.
RUN_QUEUE_SHARE_OF_DEMAND = 0.1
# The hypervisor, or the cgroup's quota, withholds this share of the processor time that was wanted.
STOLEN_SHARE = 0.2
THROTTLED_SHARE = 0.2
# With less than most of one core at work, the engine is waiting for something that we do not see.
WORKING_CORES = 0.6
# A GPU engine spins one core while it waits. More than that is arithmetic on the CPU.
CPU_ENGINE_CORES = 1.5
# A disk is at least ten times slower than DRAM, so this share of the weights is most of the step.
PAGED_WEIGHT_SHARE = 0.1
# A major fault stalls a thread for 100 microseconds on the fastest disks: a fifth of each second.
PAGING_FAULTS_PER_S = 2000

# Prompts, loads and tools

# Arithmetic outweighs the one read of the weights only when many tokens share that read.
FEWEST_COMPUTE_TOKENS = 32
# A cache would have saved at least this share of the tokens that were evaluated.
REPEATED_PROMPT_SHARE = 0.5
# A cache that served half the prompt would double the apparent rate.
CACHED_SPEEDUP = 1.5
# Slower traffic than this is the host's background, not an artifact being fetched.
DOWNLOAD_BYTES_PER_S = 1e6
DOWNLOAD_SHARE_OF_MODEL = 0.25
DOWNLOAD_BYTES = 50e6  # Where the model's size is unknown: the smallest useful models are larger.
# Two equal calls waste half of their time. A third leaves room for jitter and for other tools.
REPEATED_TOOL_SHARE = 1 / 3
