apiVersion: apps/v1
kind: Deployment
metadata:
  name: ranker
spec:
  selector:
    matchLabels: {app: ranker}
  template:
    metadata:
      labels: {app: ranker}
    spec:
      containers:
        - name: serving
          image: tensorflow/serving:2.19.0-gpu
          args:
            - --per_process_gpu_memory_fraction=0.25
            - --tensorflow_intra_op_parallelism=4
          env:
            - {name: MODEL_NAME, value: ranker}
          resources:
            limits: {nvidia.com/gpu: 1}
