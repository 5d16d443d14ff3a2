#cloud-config
fqdn: shop.example.org
packages: [vim]
groups:
  - crew: [ada]
users:
  - default
  - name: ada
    uid: 1500
    gecos: "A \"%n\" $HOME 'b'"
    groups: adm, fresh
    plain_text_passwd: secret-password
    lock_passwd: false
ssh_authorized_keys: ["PUBLIC_KEY"]
write_files:
  - path: /home/ada/a b%n
    owner: ada:crew
    permissions: 0640
    content: "secret-file \"%n\" $HOME\n'b'\n"
  - { path: /var/log/order, append: true, content: "write_files\n" }
  - { path: /mnt/a b/deferred, defer: true, encoding: b64, content: aGk= }
  - { path: /etc/orphan, owner: nobody-at-all }
bootcmd:
  - echo bootcmd >>/var/log/order
runcmd:
  - echo runcmd >>/var/log/order
  - [touch, "/var/tmp/$HOME %n 'a'\n\"b\""]
  - secret-command
mounts:
  - [tmpfs, /mnt/a b, tmpfs, size=1m]
  - [sdzz, /mnt/absent]
ntp:
  servers: [192.0.2.123]
ca_certs:
  trusted: [CERTIFICATE]
