from sapper.run import progress


def test_time_left_counts_only_this_process_s_work(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    tracker = progress.Tracker("image audit", done=500, total=1000, time_budget=90)
    with tracker.shown(True):
        now[0] = 60
        tracker.update(600)
    assert "image audit: 600/1000, about 0:04:00 left" in capsys.readouterr().err
    assert not tracker.out_of_time
    now[0] = 90
    assert tracker.out_of_time
