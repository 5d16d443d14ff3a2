#!/bin/bash
# A node's user-data. It gets ready, and runs kubeadm when `go` appears in its seed.
set -euo pipefail
name=$(cat /etc/hostname)
address=$(ip -4 -brief address show eth0 | awk -F '[ /]+' '{ print $3 }')
version=$(kubeadm version -o short)
templates=/usr/lib/kimg/templates
token=abcdef.0123456789abcdef
key=$(printf '%064d' 0)

run_as() {
  mkdir -p "/run/systemd/system/$1.service.d"
  printf '[Service]\nEnvironmentFile=-%s\nExecStart=\nExecStart=%s\n' \
    /var/lib/kubelet/kubeadm-flags.env "$2" >"/run/systemd/system/$1.service.d/kubeadm.conf"
}

# kubeadm wants a default route. This one ends at the switch.
ip route add default via 10.0.2.1
mkdir -p /etc/containerd/certs.d/_default
echo '[host."http://127.0.0.1:810"]' >/etc/containerd/certs.d/_default/hosts.toml
sed 's|.{pause_image}|kimg.local/pause:1|' $templates/etc/containerd/config.toml >/etc/containerd/config.toml
sed "s|.{mtu}|1500|; s|\"dataDir\"|\"subnet\": \"10.244.${address##*.}.0/24\", &|" \
  $templates/etc/cni/net.d/10-kimg-bridge.conflist >/etc/cni/net.d/10-bridge.conflist
run_as containerd /usr/bin/containerd
run_as kubelet "/usr/bin/kubelet --config /var/lib/kubelet/config.yaml \$KUBELET_KUBEADM_ARGS \
  --bootstrap-kubeconfig /etc/kubernetes/bootstrap-kubelet.conf --kubeconfig /etc/kubernetes/kubelet.conf"
systemctl daemon-reload
systemctl start containerd

images=(kimg.local/pause:1)
if [[ $name == cp* ]]; then
  images+=(registry.k8s.io/{etcd:3.5.16-0,kube-{apiserver,controller-manager,scheduler}:"$version"})
fi
for image in "${images[@]}"; do
  ctr --namespace k8s.io images pull --hosts-dir /etc/containerd/certs.d "$image" >/dev/null
done
cat - $templates/etc/kubernetes/kubelet.conf.d/10-container.conf >/run/init.yaml <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
bootstrapTokens: [{ token: $token }]
certificateKey: "$key"
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $version
controlPlaneEndpoint: 10.0.2.15:6443
encryptionAlgorithm: ECDSA-P256
etcd: { local: { imageTag: 3.5.16-0 } }
controllerManager: # Its usual folder is in the read-only root.
  extraArgs: [{ name: flex-volume-plugin-dir, value: /var/lib/kubelet/volumeplugins }]
---
END

touch /var/tmp/prepared
until [[ -e /run/kimg/seed/go ]]; do sleep 0.05; done
join=(kubeadm join 10.0.2.15:6443 --token "$token" --discovery-token-unsafe-skip-ca-verification --skip-phases preflight)
case $name in
  cp1) kubeadm init --config /run/init.yaml --upload-certs --skip-phases preflight,addon ;;
  cp*) "${join[@]}" --control-plane --certificate-key "$key" ;;
  *) "${join[@]}" ;;
esac
if [[ $name == cp1 ]]; then
  kubectl --kubeconfig /etc/kubernetes/admin.conf get nodes --watch >/var/tmp/nodes
fi
