# A server and two sites on one machine, with no published port. Copy this file, as compose.yaml, beside
# config/, fed/, data/, received/ and runs/. Provision with --address server --site site-a --site site-b.
name: fedwitness

x-confined: &confined
  pull_policy: never
  user: ${OWNER:?set it to the uid:gid that owns these folders}
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: on-failure:10
  stop_grace_period: 30s

x-site: &site
  <<: *confined
  image: fedwitness-client
  depends_on:
    server: {condition: service_healthy}

services:
  server:
    <<: *confined
    image: fedwitness-server
    volumes:
      - {type: bind, source: ./config, target: /config, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./fed/server, target: /fed/server, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./runs, target: /runs, bind: {create_host_path: false}}

  site-a:
    <<: *site
    volumes:
      - {type: bind, source: ./fed/kits/site-a, target: /kit, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./data/site-a.npz, target: /data, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./received/site-a, target: /received, bind: {create_host_path: false}}

  site-b:
    <<: *site
    volumes:
      - {type: bind, source: ./fed/kits/site-b, target: /kit, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./data/site-b.npz, target: /data, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./received/site-b, target: /received, bind: {create_host_path: false}}
