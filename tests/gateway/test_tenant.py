import pytest

from cerco.gateway.database import StateError
from cerco.gateway.layers.tenant import Tenant, TenantError
from gateway.office import Office, denial


@pytest.mark.lengthy
def test_a_host_stays_with_its_first_tenant(office, world):
    office.start().stop()
    other = Office(office.desk, world, office.desk.home / "other")
    other.sql("UPDATE owner SET tenant = 'globex'")
    other.configure(tenant="globex")
    with pytest.raises(TenantError, match=r'serves the tenant "acme".*delete .*/tenant'):
        other.start()
    (office.desk.state / "tenant").unlink()
    assert other.start().http.get("/healthz").status_code == 200
    other.stop()


def test_the_administrators_record_binds_every_account(here):
    record = here.write(here.root / "tenant", "globex\n")
    with pytest.raises(TenantError, match="globex"):
        Tenant("acme", [str(record)]).claim_host()
    assert not (here.state / "tenant").exists()
    Tenant("globex", [str(record)]).claim_host()
    assert (here.state / "tenant").read_text() == "globex\n"


def test_a_data_folder_cannot_be_given_to_another_tenant(office):
    office.configure(tenant="globex")
    with pytest.raises(TenantError, match='holds the data of "acme"'):
        office.start()


def test_requests_stop_when_the_host_is_reassigned(office):
    user = office.start().visitor("support-user")
    assert user.post("/v1/sessions").status_code == 200
    (office.desk.state / "tenant").write_text("globex\n")
    assert denial(user.post("/v1/sessions")) == (503, "tenant", "host_reassigned")


def test_one_folder_has_one_gateway(office):
    with pytest.raises(StateError, match=r"serving .* already"):
        office.start().start()
