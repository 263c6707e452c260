from ray import tune

config = {
    "env": "Pendulum-v1",
    "num_workers": 3,
    "tf_session_args": {
        "intra_op_parallelism_threads": 3,
        "gpu_options": {"allow_growth": True},
        "device_count": {"CPU": 1},
    },
}
tune.run("SAC", config=config)
