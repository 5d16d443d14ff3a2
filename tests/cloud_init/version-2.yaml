# No route has a metric or leads to ::/0, since cloud-init 22.4 gets both wrong for networkd.
version: 2
ethernets:
  front:
    match: { macaddress: "52:54:00:00:00:0a" }
    set-name: front
    mtu: 1400
    addresses: [192.0.2.5/24, "2001:db8::5/64"]
    gateway4: 192.0.2.1
    gateway6: "2001:db8::1"
    nameservers: { addresses: [192.0.2.53, "2001:db8::53"], search: [one.example, two.example] }
    routes:
      - { to: 198.51.100.0/24, via: 192.0.2.2 }
  eth1: { dhcp4: yes }
  eth2: { dhcp6: true }
