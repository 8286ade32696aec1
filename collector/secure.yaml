# An overlay that requires TLS and a bearer token: otelcol --config collector.yaml --config secure.yaml
receivers:
  otlp:
    protocols:
      grpc: &secured
        auth:
          authenticator: bearertokenauth
        tls:
          cert_file: ${env:MESHTRACE_TLS_CERT}
          key_file: ${env:MESHTRACE_TLS_KEY}
      http: *secured

extensions:
  bearertokenauth:
    filename: ${env:MESHTRACE_TOKEN_FILE}

service:
  extensions: [file_storage, health_check, bearertokenauth]
