apiVersion: 1
providers:
  - name: meshtrace
    folder: meshtrace
    type: file
    options:
      path: /etc/meshtrace/dashboards
