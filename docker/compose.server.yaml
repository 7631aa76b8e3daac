# The operator's machine. Copy this file, as compose.yaml, beside config/, fed/ and runs/.
name: fedwitness-server

services:
  server:
    image: fedwitness-server
    pull_policy: never
    user: ${OWNER:?set it to the uid:gid that owns these folders}
    init: true
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: on-failure:10
    stop_grace_period: 30s
    ports: ["${PORT:-9443}:9443"]
    volumes:
      - {type: bind, source: ./config, target: /config, read_only: true, bind: {create_host_path: false}}
      # Neither the authority's key nor any kit is mounted.
      - {type: bind, source: ./fed/server, target: /fed/server, read_only: true, bind: {create_host_path: false}}
      - {type: bind, source: ./runs, target: /runs, bind: {create_host_path: false}}
