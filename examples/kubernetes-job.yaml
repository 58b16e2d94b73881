# A Job that outlasts the loss of its pods. docs/launching.md explains it.
apiVersion: batch/v1
kind: Job
metadata:
  name: exp1
spec:
  backoffLimit: 4
  podFailurePolicy:
    rules: # the first match decides
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: FailJob
        onExitCodes:
          containerName: train
          operator: In
          values: [2, 126, 127]
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      containers:
        - name: train
          image: my-trainer:1 # with ckptflow, and train.py in its working directory
          # No shell comes before ckptflow: only PID 1 gets TERM.
          command: [ckptflow, exec, $(OUT), --name, $(RUN), --wait, 90s, --]
          args:
            # A pod that exits 0 completes the Job, so a trainer that TERM has stopped must not.
            - sh
            - -c
            - trap "exit 143" TERM; "$@"
            - sh
            - python
            - train.py
            - --output_dir=$(OUT)
            - --resume_from_checkpoint={checkpoint}
          env:
            - { name: CKPTFLOW_ARCHIVE, value: "s3://team-checkpoints/llm" }
            - { name: RUN, value: exp1 }
            - { name: OUT, value: /scratch/out }
          volumeMounts:
            - { name: scratch, mountPath: /scratch }
      volumes:
        - { name: scratch, emptyDir: {} }
