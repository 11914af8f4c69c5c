package main

import (
	"context"

	mesos "github.com/mesos/mesos-go/api/v1/lib"
	"github.com/mesos/mesos-go/api/v1/lib/executor"
	"github.com/mesos/mesos-go/api/v1/lib/executor/calls"
	"github.com/mesos/mesos-go/api/v1/lib/executor/config"
	"github.com/mesos/mesos-go/api/v1/lib/httpcli"
	"github.com/mesos/mesos-go/api/v1/lib/httpcli/httpexec"
	"github.com/pborman/uuid"
)

// execute reports each task that it is given as running, and then as finished.
func execute() {
	settings, err := config.FromEnv()
	check(err)
	client := httpcli.New(httpcli.Endpoint("http://" + settings.AgentEndpoint + "/api/v1/executor"))
	agent := calls.SenderWith(
		httpexec.NewSender(client.Send),
		calls.Framework(settings.FrameworkID),
		calls.Executor(settings.ExecutorID),
	)
	stream, err := agent.Send(context.Background(), calls.NonStreaming(calls.Subscribe(nil, nil)))
	check(err)
	for {
		var event executor.Event
		check(stream.Decode(&event))
		switch event.GetType() {
		case executor.Event_LAUNCH:
			report(agent, event.Launch.Task, mesos.TASK_RUNNING)
			report(agent, event.Launch.Task, mesos.TASK_FINISHED)
		case executor.Event_SHUTDOWN:
			return
		}
	}
}

func report(agent calls.Sender, task mesos.TaskInfo, state mesos.TaskState) {
	status := mesos.TaskStatus{
		TaskID:     task.TaskID,
		State:      &state,
		Source:     mesos.SOURCE_EXECUTOR.Enum(),
		ExecutorID: &task.Executor.ExecutorID,
		UUID:       uuid.NewRandom(),
	}
	check(calls.SendNoData(context.Background(), agent, calls.NonStreaming(calls.Update(status))))
}
