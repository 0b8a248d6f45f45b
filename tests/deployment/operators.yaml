# JSON Schemas for the fields of the two operators that the examples use. They are a small part of the operators' own
# definitions. The pods inside are checked against Kubernetes' schema instead.
PyTorchJob:
  required: [apiVersion, kind, metadata, spec]
  properties:
    apiVersion: {const: kubeflow.org/v1}
    metadata: &metadata
      required: [name]
      properties: {name: {pattern: "^[a-z]([-a-z0-9]*[a-z0-9])?$"}}
    spec:
      additionalProperties: false
      required: [pytorchReplicaSpecs]
      properties:
        runPolicy:
          additionalProperties: false
          properties: {cleanPodPolicy: {enum: [All, Running, None]}}
        pytorchReplicaSpecs:
          propertyNames: {enum: [Master, Worker]}
          additionalProperties:
            additionalProperties: false
            required: [template]
            properties:
              replicas: {type: integer}
              restartPolicy: {enum: [Always, OnFailure, Never, ExitCode]}
              template: &template {required: [spec]}
RayCluster:
  required: [apiVersion, kind, metadata, spec]
  properties:
    apiVersion: {const: ray.io/v1}
    metadata: *metadata
    spec:
      additionalProperties: false
      required: [headGroupSpec]
      properties:
        rayVersion: {type: string}
        headGroupSpec:
          additionalProperties: false
          required: [template]
          properties:
            rayStartParams: &parameters {additionalProperties: {type: string}}
            template: *template
        workerGroupSpecs:
          items:
            additionalProperties: false
            required: [groupName, minReplicas, maxReplicas, template]
            properties:
              groupName: {type: string}
              replicas: {type: integer}
              minReplicas: {type: integer}
              maxReplicas: {type: integer}
              rayStartParams: *parameters
              template: *template
