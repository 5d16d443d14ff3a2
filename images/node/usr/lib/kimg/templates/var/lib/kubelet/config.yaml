# Written at every boot. Put changes in /etc/kubernetes/kubelet.conf.d/NAME.conf.
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication:
  anonymous: { enabled: false }
  webhook: { enabled: true }
  x509: { clientCAFile: /etc/kubernetes/pki/ca.crt }
authorization: { mode: Webhook }
cgroupDriver: systemd
clusterDNS: ["${dns_service}"]
clusterDomain: "${dns_domain}"
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
resolvConf: /run/systemd/resolve/resolv.conf
# A baked image should not queue behind a slow download.
serializeImagePulls: false
maxParallelImagePulls: 5
staticPodPath: /etc/kubernetes/manifests
volumePluginDir: /var/lib/kubelet/volumeplugins
