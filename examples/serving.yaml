# Two models under TF Serving. The first's devices do not fit a T4, and the second's variable is
# one that TensorFlow ignores.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tagger
data:
  session.config: |
    gpu_options {
      experimental {
        virtual_devices { memory_limit_mb: [4096, 12288] }
      }
    }
---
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
          image: tensorflow/serving:2.14.1-gpu
          args:
            - --model_name=ranker
            - --per_process_gpu_memory_fraction=0.5
          env:
            - name: TF_FORCE_GPU_ALLOW_GROWTH
              value: "1"
          resources:
            limits: {nvidia.com/gpu: 1}
