#!/bin/sh
# Installs or upgrades Cerco from a wheel's path or URL, and starts the gateway.
set -eu
case "${1:?usage: cerco-gateway-install WHEEL}" in
  https://*) wheel=$1 ;;
  *) wheel=file://$(realpath -e "$1") ;;
esac
umask 022
python3 -m venv --clear /opt/cerco
/opt/cerco/bin/pip install "cerco[gateway] @ $wheel"
ln -sf /opt/cerco/bin/cerco /usr/local/bin/cerco
systemctl daemon-reload
systemctl enable cerco-gateway
systemctl restart cerco-gateway
