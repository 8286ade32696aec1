import json

from meshtrace.records import codec
from meshtrace.records.hardware import GpuReading, Sample


def test_a_gpu_s_neighbours_links_and_share_survive_the_monitor_s_json():
    gpu = GpuReading(
        "MIG-1",
        process_bytes={7: None},
        process_names={7: "python3"},
        nvlink_rx_bytes_per_s=2e9,
        peers={"GPU-2": "host"},
    )
    sent = codec.dumps(codec.encode(Sample(1, gpus=(gpu,))))
    assert codec.decode(Sample, json.loads(sent)).gpus == (gpu,)
