"""Gets FSDP and Lightning's DeepSpeed strategy past the checks with which the frameworks keep them to GPUs."""

import sys

import torch
from lightning.pytorch import strategies
from torch.distributed.fsdp import fully_shard


class DeepSpeed(strategies.DeepSpeedStrategy):
    def __init__(self):
        super().__init__(stage=2, process_group_backend="gloo", logging_batch_size_per_gpu=4, overlap_comm=False)
        self.config["zero_optimization"].update(reduce_bucket_size=100_000, allgather_bucket_size=100_000)
        sys.modules["deepspeed"].ops.__compatible_ops__["deepspeed_shm_comm"] = False

    def _setup_model_and_optimizer(self, *arguments):
        self.parallel_devices = [torch.device("cpu", 0)] * 2
        try:
            return super()._setup_model_and_optimizer(*arguments)
        finally:
            self.parallel_devices = [torch.device("cpu")] * 2

    def setup_environment(self):
        strategies.deepspeed._validate_device_index_selection = lambda _: None
        strategies.DDPStrategy.setup_environment(self)


class Fsdp1(strategies.FSDPStrategy):
    def __init__(self):
        super().__init__(state_dict_type="sharded", device_id=torch.device("cpu"), process_group_backend="gloo")

    def _setup_model(self, model):
        return torch.distributed.fsdp.FullyShardedDataParallel(model, **self.kwargs)


class Fsdp2(strategies.ModelParallelStrategy):
    def __init__(self):
        super().__init__(data_parallel_size=2, tensor_parallel_size=1)

    def connect(self, model):
        def configure_model(module):
            fully_shard(module.net, mesh=self.device_mesh["data_parallel"])

        type(model).configure_model = configure_model
        super().connect(model)


def let_accelerate_shard():
    from accelerate import DistributedType
    from accelerate.state import AcceleratorState

    usual = AcceleratorState.__init__

    def begin(state, *arguments, **options):
        usual(state, *arguments, **options)
        if options.get("fsdp_plugin"):
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, options["fsdp_plugin"]

    AcceleratorState.__init__ = begin
