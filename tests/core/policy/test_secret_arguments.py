"""Telling a command line with a secret in it from one that only looks random."""

import pytest

from cerco.core.policy.dotfiles.secrets import has_secret_argument

WITH_SECRETS = """
    tool --password hunter
    mysql -uroot -phunter db
    DB_PASS=hunter ./deploy
    GH_PAT=hunter gh api user
    curl https://ci.test/build?key=hunter
    curl -su me:hunter https://ci.test
    curl -ume:hunter https://ci.test
    curl --user=me:hunter https://ci.test
    curl -H 'X-Auth-Key: hunter' https://ci.test
    curl -b session=hunter https://ci.test
    curl -d 'user=me&pass=hunter' https://ci.test
    curl -d hello https://hooks.test/services/T0A1B2C3D4E5F6/hunter
    twine upload -p hunter dist/*
    git ftp push -p hunter
    http -a me:hunter ci.test
    lftp -u me,hunter ftp.test
    zip -P hunter a.zip a
    echo hunter | sudo -S true
    openssl enc -aes-256-cbc -k hunter
"""
HONEST = """
    /nix/store/3k9x1v7qz0a8b2c4d6f5g7h9j1l3m5n7-git-lfs-3.5.1/bin/git-lfs clean -- %f
    /opt/envs/py311torch21cu118/bin/python3.11 -m nbstripout --extra-keys 'metadata.a'
    sops --age age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p -e /dev/stdin
    ansible-vault view --vault-password-file ~/.vp
    git-crypt clean --key-name=work
    git diff 4b825dc642cb6eb9a060e54bf8d69288fbee4904
    xdg-open https://example.com/me/project/compare/$1?expand=1
    git branch | sort --key=2
    KEY=$(git branch --show-current); OLDPWD=x; echo $KEY
    GIT_AUTHOR_NAME=x git log --author=me -p
    tool --token "$TOKEN"
"""


@pytest.mark.parametrize("command", WITH_SECRETS.strip().splitlines())
def test_a_secret_that_is_written_out_is_found(command):
    assert has_secret_argument(command)


@pytest.mark.parametrize("command", HONEST.strip().splitlines())
def test_a_hash_a_path_or_a_variable_is_none(command):
    assert not has_secret_argument(command)
