apiVersion: v1
kind: Namespace
metadata:
  name: cockroachdb
  labels: { pod-security.kubernetes.io/enforce: restricted }
---
apiVersion: v1
kind: ServiceAccount
metadata: { name: cockroachdb }
automountServiceAccountToken: false
---
apiVersion: kimg/v1
kind: Certificate
metadata: { name: cockroachdb-node }
spec:
  authority: cockroachdb
  subject: node
  files: { certificate: node.crt, key: node.key }
  names:
    - localhost
    - 127.0.0.1
    - cockroachdb-public
    - cockroachdb-public.cockroachdb
    - "cockroachdb-public.cockroachdb.svc.${kimg.dns_domain}"
    - "*.cockroachdb"
    - "*.cockroachdb.cockroachdb"
    - "*.cockroachdb.cockroachdb.svc.${kimg.dns_domain}"
    - cockroachdb.cockroachdb.svc.clusterset.local
    - "*.${kimg.cluster}.cockroachdb.cockroachdb.svc.clusterset.local"
---
apiVersion: kimg/v1
kind: Certificate
metadata: { name: cockroachdb-root }
spec:
  authority: cockroachdb
  subject: root
  files: { certificate: client.root.crt, key: client.root.key }
---
# For clients.
apiVersion: v1
kind: Service
metadata: { name: cockroachdb-public }
spec:
  selector: { app.kubernetes.io/name: cockroachdb }
  ports:
    - { name: sql, port: 26257 }
    - { name: http, port: 8080 }
---
# Names each pod. None is ready until they have found each other.
apiVersion: v1
kind: Service
metadata: { name: cockroachdb }
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app.kubernetes.io/name: cockroachdb }
  ports:
    - { name: sql, port: 26257 }
    - { name: http, port: 8080 }
---
apiVersion: multicluster.x-k8s.io/v1alpha1
kind: ServiceExport
metadata: { name: cockroachdb }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: { name: cockroachdb }
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: cockroachdb }
---
apiVersion: apps/v1
kind: StatefulSet
metadata: { name: cockroachdb }
spec:
  serviceName: cockroachdb
  replicas: "${kimg.replicas}"
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/name: cockroachdb }
  template:
    metadata:
      labels: { app.kubernetes.io/name: cockroachdb }
    spec:
      serviceAccountName: cockroachdb
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300
      nodeSelector: { kubernetes.io/os: linux }
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels: { app.kubernetes.io/name: cockroachdb }
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: cockroachdb
          image: "${kimg.image.cockroach}"
          command:
            - /bin/sh
            - -c
            # SIGHUP makes it read its renewed certificates.
            - while sleep 600; do kill -HUP 1; done & exec /cockroach/cockroach "$@"
            - cockroach
          args:
            - start
            - --certs-dir=/certs
            - --store=/data
            - --advertise-addr=$(POD_NAME).${kimg.cluster}.cockroachdb.cockroachdb.svc.clusterset.local
            - --join=cockroachdb-0.${kimg.peers}.cockroachdb.cockroachdb.svc.clusterset.local
            - --join=cockroachdb-1.${kimg.peers}.cockroachdb.cockroachdb.svc.clusterset.local
            - --join=cockroachdb-2.${kimg.peers}.cockroachdb.cockroachdb.svc.clusterset.local
            - --locality=${kimg.locality}
            - --cache=25%
            - --max-sql-memory=25%
            - "--log=sinks: {stderr: {filter: WARNING}}"
          env:
            - { name: POD_NAME, valueFrom: { fieldRef: { fieldPath: metadata.name } } }
          ports:
            - { name: sql, containerPort: 26257 }
            - { name: http, containerPort: 8080 }
          resources:
            requests: { cpu: "${kimg.cpu}", memory: "${kimg.memory}" }
            limits: { memory: "${kimg.memory}" }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          readinessProbe:
            httpGet: { scheme: HTTPS, port: http, path: "/health?ready=1" }
            periodSeconds: 5
            timeoutSeconds: 5
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: certs, mountPath: /certs, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        # 0440. Cockroach lets its group read a key only if root owns the file, as here.
        - { name: certs, secret: { secretName: cockroachdb-node, defaultMode: 288 } }
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: data }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: "${kimg.storage}" }
---
apiVersion: batch/v1
kind: Job
metadata:
  name: cockroachdb-init
  annotations: { kimg/if: "${kimg.is_first}", kimg/once: "" }
spec:
  template:
    spec:
      serviceAccountName: cockroachdb
      automountServiceAccountToken: false
      enableServiceLinks: false
      restartPolicy: OnFailure
      nodeSelector: { kubernetes.io/os: linux }
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: init
          image: "${kimg.image.cockroach}"
          # By the name that other clusters use, so that it waits until such names resolve.
          env:
            - { name: COCKROACH_HOST, value: "cockroachdb-0.${kimg.cluster}.cockroachdb.cockroachdb.svc.clusterset.local" }
          command:
            - /bin/sh
            - -c
            - |
              until said=`/cockroach/cockroach init --certs-dir=/certs 2>&1`; do
                case $said in *"already been initialized"*) break ;; esac
                echo "$said"
                sleep 5
              done
              echo "$said"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: certs, mountPath: /certs, readOnly: true }
      volumes:
        - { name: certs, secret: { secretName: cockroachdb-root, defaultMode: 288 } }
