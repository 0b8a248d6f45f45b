# Qwen3-32B on 4 pods of 8 GPUs, under Kubeflow's Training Operator v1. It needs the secret relax-token and the
# ReadWriteMany claim relax-shared: see docs/deployment.md.
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: relax-qwen3-32b
spec:
  runPolicy:
    cleanPodPolicy: Running
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: Never
      template: &pod
        spec:
          securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
          containers:
            # The operator requires this name. It sets MASTER_ADDR, PET_NNODES and PET_NODE_RANK.
            - name: pytorch
              image: registry.example.com/relax:cuda
              command:
                - bash
                - scripts/entrypoint/spmd-multinode.sh
                - scripts/training/text/run-qwen3-32B-32xgpu.sh
                - --sglang-python
                - /opt/sglang/bin/python
              env:
                - name: HOST_IP
                  valueFrom: {fieldRef: {fieldPath: status.podIP}}
                - name: RAY_AUTH_TOKEN
                  valueFrom: {secretKeyRef: {name: relax-token, key: token}}
                - {name: MODEL_DIR, value: /shared/models}
                - {name: DATA_DIR, value: /shared/data}
                - {name: EXP_DIR, value: /shared/runs}
              resources:
                limits: {nvidia.com/gpu: "8", cpu: "96", memory: 1000Gi}
              volumeMounts:
                - {name: shared, mountPath: /shared}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shared
              persistentVolumeClaim: {claimName: relax-shared}
            # Ray's object store and NCCL need far more than a container's 64 MB.
            - name: shm
              emptyDir: {medium: Memory}
    Worker:
      replicas: 3
      restartPolicy: Never
      template: *pod
