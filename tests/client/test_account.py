"""A site's privacy account, held against Google's dp-accounting."""

import statistics

import dp_accounting
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedwitness.client.account import Account, AccountFiles
from fedwitness.client.site import Refusal
from fedwitness.errors import InputError
from fedwitness.settings.privacy import SitePrivacySettings
from fedwitness.settings.task import TrainingSettings

USUAL = TrainingSettings()


def opened(epsilon=3, examples=3000, delta=1e-5):
    return Account.opened(SitePrivacySettings(epsilon=epsilon, delta=delta), "", examples)


def epsilon_by(accountant, account):
    for each in account.payments:
        gaussian = dp_accounting.GaussianDpEvent(each.noise_multiplier)
        accountant.compose(dp_accounting.PoissonSampledDpEvent(each.sampling_rate, gaussian), each.steps)
    return accountant.get_epsilon(account.budget.delta) + account.count_epsilon


@pytest.mark.parametrize(("epsilon", "batch"), [(0.1, 32), (3, 32), (3, 256), (8, 64), (8, 5000)])
def test_a_planned_run_spends_just_its_epsilon(epsilon, batch):
    account = opened(epsilon)
    for number in range(4):
        account.payments.append(account.quote(TrainingSettings(batch_size=batch), number, 4 - number))
    assert epsilon_by(dp_accounting.rdp.RdpAccountant([account.payments[0].order]), account) == pytest.approx(
        epsilon, rel=0.01
    )
    exact = dp_accounting.pld.PLDAccountant(value_discretization_interval=epsilon / 2000)
    assert 0.75 * epsilon < epsilon_by(exact, account) <= epsilon
    with pytest.raises(Refusal, match="budget is spent"):
        account.quote(USUAL, 5, 1)


requests = st.tuples(st.sampled_from([1, 32, 400, 10**9]), st.sampled_from([1, 9, 10**30]), st.integers(1, 3))


@settings(max_examples=15)
@given(st.lists(requests, min_size=3, max_size=6))
def test_no_series_of_requests_spends_more(asked):
    account = opened(2)
    for number, (batch, epochs, left) in enumerate(asked):
        try:
            account.payments.append(
                account.quote(TrainingSettings(batch_size=batch, epochs=epochs), number, left)
            )
        except Refusal:
            continue
    assert len(orders := {each.order for each in account.payments}) <= 1
    assert epsilon_by(dp_accounting.rdp.RdpAccountant([*orders] or [2]), account) <= 2


def test_the_count_has_laplace_noise_of_the_epsilon_that_it_is_charged():
    accounts = [opened(5) for _ in range(3000)]
    error = statistics.fmean(abs(each.examples - 3000) for each in accounts)
    assert error == pytest.approx(1 / accounts[0].count_epsilon, rel=0.06)


@pytest.fixture
def files(tmp_path):
    files = AccountFiles([tmp_path / "home" / "account.json", tmp_path / "out" / "account.json"])
    files.write(opened())
    return files


def spend(files, left=4):
    files.pay(files.read().quote(USUAL, 1, left))


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("harm", ["deleted", "emptied", "torn", "restored"])
def test_harm_to_one_copy_forgets_nothing(files, which, harm):
    path = files.paths[which]
    backup = path.read_bytes()
    spend(files)
    path.write_bytes({"torn": path.read_bytes()[:-90], "restored": backup}.get(harm, b""))
    if harm == "deleted":
        path.unlink()
    spend(files, 3)
    assert AccountFiles([path]).read().share_spent == pytest.approx(0.5)


def test_a_lost_account_is_not_a_fresh_one(files):
    files.paths[0].unlink()
    files.paths[1].write_text("{")
    with pytest.raises(InputError, match=r"account is lost.*damaged"):
        files.read()


def test_two_accounts_are_not_taken_for_one(files):
    opened().write(files.paths[0])
    with pytest.raises(InputError, match="separate privacy accounts"):
        files.read()


def test_of_two_processes_that_planned_on_the_same_rest_only_one_may_send(files):
    first, second = (files.read().quote(USUAL, 1, 1) for _ in range(2))
    files.pay(first)
    with pytest.raises(Refusal, match="another process"):
        files.pay(second)
