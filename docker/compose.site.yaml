# A site's machine. Copy this file, as compose.yaml, beside kit/ and received/. No port is opened.
name: fedwitness-site

services:
  client:
    image: fedwitness-client
    pull_policy: never
    user: ${OWNER:?set it to the uid:gid that owns these folders}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: on-failure:10
    stop_grace_period: 30s
    environment:
      FEDWITNESS_NODE_CONFIG: ${NODE_CONFIG:-}
      FEDWITNESS_EPSILON: ${EPSILON:-}
      FEDWITNESS_DELTA: ${DELTA:-}
      FEDWITNESS_MIN_SITES: ${MIN_SITES:-}
      FEDWITNESS_PIN: ${PIN:-}
    volumes:
      - {type: bind, source: ./kit, target: /kit, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: "${DATA:?set it to the path of the examples}", target: /data, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./received, target: /received, bind: {create_host_path: false}}
