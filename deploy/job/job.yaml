apiVersion: batch/v1
kind: Job
metadata:
  name: tunecrate
spec:
  backoffLimit: 4
  # A replacement starts only once the old pod has saved and released the run folder.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: Ignore
        onExitCodes: {containerName: tunecrate, operator: In, values: [75]}
      - action: FailJob
        onExitCodes: {containerName: tunecrate, operator: In, values: [2, 3, 4]}
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tunecrate
    spec:
      restartPolicy: Never
      # One micro-batch and one checkpoint. `--dry_run` shows how much a checkpoint writes.
      terminationGracePeriodSeconds: 300
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: tunecrate
          image: tunecrate
          args: [sft, --recipe, gemma]
          envFrom:
            - secretRef: {name: tunecrate, optional: true}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "4", memory: 32Gi}
            limits: {nvidia.com/gpu: 1, memory: 32Gi}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: outputs, mountPath: /outputs}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: data, persistentVolumeClaim: {claimName: tunecrate-data}}
        - {name: cache, persistentVolumeClaim: {claimName: tunecrate-cache}}
        - {name: outputs, persistentVolumeClaim: {claimName: tunecrate-outputs}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
